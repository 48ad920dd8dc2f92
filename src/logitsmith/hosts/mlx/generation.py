"""`generate`: prompts and `SamplingParams` in, `Result`s out, with an mlx-lm model."""

from collections.abc import Iterable, Sequence
from typing import Any

from logitsmith import defaults
from logitsmith.contracts.results import Result
from logitsmith.hosts.common.completion import Completion, check_params, finish_all, within_context
from logitsmith.hosts.mlx import loops
from logitsmith.hosts.mlx.model import context_of, sampler_for, window_of
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.sampler import Sampler
from logitsmith.text.calls import prompts_with_params, with_position
from logitsmith.text.prompts import Prompt, PromptEncoder


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Iterable[Prompt],
    params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    processors: Iterable[Any] = (),
    sampler: Sampler | None = None,
    max_batch_size: int = defaults.MAX_BATCH_SIZE,
    draft_model: Any = None,
    num_draft_tokens: int = 2,
) -> list[Result]:
    """Complete each prompt, as `LLM.generate` does. `model` and `tokenizer` are what `mlx_lm.load` returns.

    `processors` registers processors for the call; or pass a `sampler` of your own, which may serve many calls.
    The choices run as one batch. With a `draft_model` they run in turn, and each has the tokens that it would without.
    """
    for name, size in (("max_batch_size", max_batch_size), ("num_draft_tokens", num_draft_tokens)):
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name}: must be a whole number of at least 1, got {size!r}")
    requests = prompts_with_params(prompts, SamplingParams() if params is None else params)
    admission = _Admission(sampler_for(model, tokenizer, processors, sampler), context_of(model))
    try:
        results = admission.admit_all(requests)
        unfinished = [each for each in admission.completions if not each.has_ended]
        if draft_model is not None:
            _check_room_for_drafts(model, unfinished, num_draft_tokens)
            for completion in unfinished:
                loops.run_with_drafts(model, completion, draft_model, num_draft_tokens)
        elif min(len(unfinished), max_batch_size) > 1:
            loops.run_batch(model, unfinished, max_batch_size)
        else:
            for completion in unfinished:
                loops.run_alone(model, completion)
    finally:
        finish_all(admission.completions)
    return results


def _check_room_for_drafts(model: Any, completions: list[Completion], num_draft_tokens: int) -> None:
    """mlx-lm cannot take a rejected draft out of a sliding window that is full, and then goes on with it there."""
    window = window_of(model)
    longest = max((len(each.prompt_ids) + (each.max_tokens or 0) for each in completions), default=0)
    if window is not None and longest + num_draft_tokens >= window:
        message = f"the prompt, max_tokens and the drafts must fit the model's sliding window of {window:,} tokens"
        raise InvalidRequest(f"draft_model: {message}", "draft_model")


class _Admission:
    """Puts every choice in the sampler before the model runs, so that a refusal wastes nothing."""

    def __init__(self, sampler: Sampler, context: int) -> None:
        self._sampler, self._context = sampler, context
        self._encoder = PromptEncoder(sampler.vocabulary, context)
        self.completions: list[Completion] = []

    def admit_all(self, requests: list[tuple[Prompt, SamplingParams]]) -> list[Result]:
        """Results whose choices fill as the completions run."""
        results: list[Result] = []
        try:
            for prompt, params in requests:
                results.append(self._admit(prompt, params))
        except InvalidRequest as error:
            raise with_position(error, len(results), len(requests)) from None
        return results

    def _admit(self, prompt: Prompt, params: SamplingParams) -> Result:
        check_params(params, "mlx-lm")
        prompt_ids, output_ids = self._encoder.encode(prompt)
        params = within_context(self._encoder.params_for(prompt, params), self._context, prompt_ids, output_ids)
        result = Result(prompt_ids, [])
        for index in range(params.n):
            completion = Completion(self._sampler, params, prompt_ids, output_ids, index=index)
            self.completions.append(completion)
            result.choices.append(completion.choice)
        return result
