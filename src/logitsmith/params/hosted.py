"""The parameters of a request that a host has begun to apply before it calls the sampler."""

from logitsmith.params.sampling import SamplingParams


class HostedParams(SamplingParams):
    edited_by: str = ""  # what has already changed the logits, as in "vLLM's logit_bias"


def why_not_raw(params: SamplingParams) -> str | None:
    """Why the sampler's logits are not the model's own for this request, if they are not."""
    if isinstance(params, HostedParams) and params.edited_by:
        return f"needs the model's own logits, but they arrive changed by {params.edited_by}"
    return None
