"""`LogitsAdapter`: our processors as one item of an ordinary `logits_processor` list."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LogitsProcessor

from logitsmith.hosts.common import handover as fields
from logitsmith.hosts.transformers import rows as batch
from logitsmith.kernels.layout import Stage
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.sampling import in_stages
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Sampler
from logitsmith.sampler.failures import logger

_LEFT_TO_GENERATE = in_stages("engine", "observe") - {"stop_token_ids", "ignore_eos"}
# The score of EOS in a row that has failed: the only one left to sample, yet a beam that takes it loses to any other.
_LAST_RESORT = -1e9

Output = NDArray[np.int64]


class LogitsAdapter(LogitsProcessor):
    """Applies `sampling_params` to the scores of the prompts in `input_ids`, and leaves the draw to `generate()`.

    Every call reads each row's history afresh, so beams may reorder the rows and assisted decoding may rewind them.
    `errors` holds the cause for each row that has been forced to EOS.
    """

    def __init__(
        self,
        sampling_params: SamplingParams | Sequence[SamplingParams],
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        tokenizer: Any = None,
        eos_token_ids: Iterable[int] | None = None,
        processors: Iterable[Any] = (),
    ) -> None:
        self.errors: dict[int, str] = {}
        self._padded = input_ids.cpu().numpy().copy()
        self._prompts = batch.unpadded(input_ids, attention_mask)
        self._params = batch.for_each_prompt(sampling_params, len(input_ids))
        self._tokenizer, self._processors = tokenizer, list(processors)
        eos = getattr(tokenizer, "eos_token_id", None)
        self._eos = list(eos_token_ids) if eos_token_ids is not None else [] if eos is None else [eos]
        registry = Registry(self._processors)
        self._stages = [_stage(params, registry) for params in self._params]
        self._seed = batch.shared_seed()
        self._followers: dict[tuple[int, ...], _Follower] = {}  # by the scores' shape, as an assistant's may differ

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        outputs, follower = self._outputs(input_ids), self._follower(scores)
        copies, result = len(scores) // len(self._prompts), scores.clone()
        due: dict[Stage, list[int]] = {}
        for row, output in enumerate(outputs):
            prompt, choice = divmod(row, copies)
            params = self._params[prompt]
            if params.ignore_eos or not np.isin(output, self._eos).any():
                follower.follow(row, params, self._prompts[prompt], choice, output)
                due.setdefault(self._stages[prompt], []).append(row)
        for stage, rows in due.items():
            values, causes = follower.sampler._export(scores[rows], rows, stage)
            result[rows] = (values.log() if stage == Stage.FINAL else values).to(scores.dtype)
            for index, cause in causes.items():
                follower.forget(rows[index])
                self._end(result, rows[index], cause)
        return result  # type: ignore[return-value]

    def _outputs(self, input_ids: torch.Tensor) -> Output:
        tokens, (prompts, width) = input_ids.cpu().numpy(), self._padded.shape
        if not np.array_equal(tokens[:, :width], self._padded.repeat(len(tokens) // prompts, axis=0)):
            raise ValueError("this LogitsAdapter was made for other input_ids: make one for each batch of prompts")
        return tokens[:, width:].copy()

    def _follower(self, scores: torch.Tensor) -> "_Follower":
        if scores.shape not in self._followers:
            options = {"eos_token_ids": self._eos, "tokenizer": self._tokenizer, "processors": self._processors}
            sampler = Sampler(scores.shape[1], device=scores.device, **options)
            self._followers[scores.shape] = _Follower(sampler, self._seed)
        return self._followers[scores.shape]

    def _end(self, scores: torch.Tensor, row: int, cause: str) -> None:
        if not self._eos:
            raise RuntimeError(f"row {row} has failed, and there is no EOS token to end it with: {cause}")
        if self.errors.get(row) != cause:
            logger.warning("row %d is forced to EOS: %r", row, cause)
        self.errors[row] = cause
        scores[row] = -math.inf
        scores[row, self._eos[0]] = max(_LAST_RESORT, torch.finfo(scores.dtype).min)


class _Follower:
    """A sampler whose sequence for each row is moved to whatever history the row now has."""

    def __init__(self, sampler: Sampler, seed: int) -> None:
        self.sampler, self._seed = sampler, seed
        self._outputs: dict[int, Output] = {}

    def follow(self, row: int, params: SamplingParams, prompt: list[int], choice: int, output: Output) -> None:
        if row not in self._outputs:
            params = params.replace(seed=self._seed + row) if params.seed in (None, -1) else params
            self.sampler.add(row, params, prompt_ids=prompt, choice=choice)
        known = self._outputs.get(row, output[:0])
        kept = _common_length(known, output)
        self.sampler.rewind(row, len(known) - kept)
        failed = self.sampler.commit([row], [output[kept:]])
        self._outputs[row] = output[:0] if failed else output

    def forget(self, row: int) -> None:
        """A failure belongs to a history and not to a row, which may next hold another beam or lose its drafts."""
        self.sampler.remove(row)
        del self._outputs[row]


def _common_length(first: Output, second: Output) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _stage(params: SamplingParams, registry: Registry) -> Stage:
    """How far a row goes. Edited scores keep their scale, which beams compare; shaped ones are log-probabilities."""
    for name in fields.changed(params, _LEFT_TO_GENERATE):
        raise refusal(name, getattr(params, name), "is left to generate() when a LogitsAdapter is used")
    shaped = fields.any_invariant(registry.resolve(params)) or fields.changed(params, fields.SHAPING)
    return Stage.FINAL if shaped else Stage.EDITED
