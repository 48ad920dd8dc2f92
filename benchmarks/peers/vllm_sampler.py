"""vLLM's own V1 sampler, called as its model runner calls it, for comparing speed.

It needs vLLM in the environment, such as the one that `make test-hosts` builds. Written against 0.32.
"""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from types import SimpleNamespace

import torch

from logitsmith.bench.timing import Contender
from logitsmith.bench.workloads import history
from logitsmith.params.sampling import SamplingParams

_FIELDS = {
    *("temperature", "min_p", "top_k", "top_p", "logit_bias", "logprobs"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
}


def available() -> bool:
    return all(map(importlib.util.find_spec, ("vllm", "vllm.v1.sample.sampler")))


def version() -> str:
    return importlib.import_module("vllm").__version__


def supports(params: SamplingParams) -> bool:
    """Whether vLLM's sampler is given every field that `params` sets."""
    return params.model_dump(exclude_defaults=True).keys() <= _FIELDS


def stepper(params: SamplingParams, logits: torch.Tensor) -> Contender:
    """A step for tensors like `logits`, each row with the benchmark's history behind it."""
    return Batch(params, logits.shape[1], [history(row, logits.shape[1]) for row in range(len(logits))]).sample


class Batch:
    """One request with `params` for each (prompt, output) of `histories`. The prompts are of one length."""

    def __init__(self, params: SamplingParams, vocab_size: int, histories: Sequence[tuple[list, list]]) -> None:
        from vllm.platforms import current_platform
        from vllm.v1.sample.sampler import Sampler

        current_platform.import_kernels()
        self._outputs = [list(output) for _, output in histories]
        self._metadata = _metadata(params, vocab_size, [prompt for prompt, _ in histories], self._outputs)
        self._sampler = Sampler()

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor) -> list[int]:
        """Draw from `logits`, which are overwritten, and add the tokens to the outputs."""
        tokens = self._sampler(logits, self._metadata).sampled_token_ids[:, 0].tolist()
        for output, token in zip(self._outputs, tokens, strict=True):
            output.append(token)
        return tokens


def _metadata(params: SamplingParams, vocab_size: int, prompts: list[list], outputs: list[list]):
    """As in the runner, a stage that nobody asks for is left out."""
    from vllm.v1.sample.metadata import SamplingMetadata

    def column(value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((len(prompts),), value, dtype=dtype)

    greedy = params.temperature == 0
    return SamplingMetadata(
        temperature=None if greedy else column(params.temperature),
        all_greedy=greedy,
        all_random=not greedy,
        top_p=column(params.top_p) if params.top_p < 1 else None,
        top_k=column(params.top_k, torch.int32) if 0 < params.top_k < vocab_size else None,
        generators={},
        max_num_logprobs=params.logprobs,
        no_penalties=(params.repetition_penalty, params.frequency_penalty, params.presence_penalty) == (1, 0, 0),
        prompt_token_ids=torch.tensor(prompts),
        frequency_penalties=column(params.frequency_penalty),
        presence_penalties=column(params.presence_penalty),
        repetition_penalties=column(params.repetition_penalty),
        output_token_ids=outputs,
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=_built_in_processors(params, prompts, outputs),
    )


def _built_in_processors(params: SamplingParams, prompts: list[list], outputs: list[list]):
    import vllm
    from vllm.v1.sample.logits_processor import BatchUpdate, build_logitsprocs

    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(prompts)), speculative_config=None)
    processors = build_logitsprocs(config, torch.device("cpu"), is_pin_memory=False, is_pooling_model=False)
    theirs = vllm.SamplingParams(**params.model_dump(include=_FIELDS))
    added = [(row, theirs, prompt, outputs[row]) for row, prompt in enumerate(prompts)]
    for processor in processors.all:
        processor.update_state(BatchUpdate(batch_size=len(added), removed=[], added=added, moved=[]))
    return processors
