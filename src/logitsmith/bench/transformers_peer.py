"""transformers' processors and `multinomial`, called as `generate()` calls them. Its top-p is a torch sort."""

from typing import Any

import torch
import transformers

from logitsmith.bench.timing import Contender
from logitsmith.bench.workloads import history
from logitsmith.params import SamplingParams


def supports(params: SamplingParams) -> bool:
    return not params.stats


def stepper(params: SamplingParams, logits: torch.Tensor) -> Contender:
    """Leaves out the bias, the logprobs and two of the three penalties, which transformers lacks or does slowly."""
    histories = (history(row, logits.shape[1]) for row in range(len(logits)))
    input_ids = torch.tensor([prompt + output for prompt, output in histories], device=logits.device)
    processors = _processors(params)

    def step(values: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = processors(input_ids, values.float())
        return torch.multinomial(scores.softmax(-1), 1) if params.temperature else scores.argmax(-1)

    return step


def _processors(params: SamplingParams) -> Any:
    settings = [
        (transformers.RepetitionPenaltyLogitsProcessor, params.repetition_penalty, params.repetition_penalty != 1),
        (transformers.TemperatureLogitsWarper, params.temperature, params.temperature > 0),
        (transformers.MinPLogitsWarper, params.min_p, params.min_p > 0),
        (transformers.TopKLogitsWarper, params.top_k, params.top_k > 0),
        (transformers.TopPLogitsWarper, params.top_p, params.top_p < 1),
    ]
    return transformers.LogitsProcessorList(kind(value) for kind, value, wanted in settings if wanted)
