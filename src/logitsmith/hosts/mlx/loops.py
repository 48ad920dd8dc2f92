"""Runs completions through mlx-lm's own loops, with logitsmith's step in the place of its sampler.

mlx-lm gives a sampler log-probabilities that are rounded in the model's dtype, so the step reads the logits before
that. Each processor hook then returns a single column, which spares mlx-lm its own work over the vocabulary.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step, generation_stream, speculative_generate_step, wired_limit

from logitsmith.hosts.common.completion import Completion
from logitsmith.hosts.mlx.draws import Draws
from logitsmith.hosts.mlx.model import as_tensor
from logitsmith.params import limits

_UNUSED_TOKEN = 0  # for a row that has ended or failed, which the model may yet be fed
_PREFILL_BATCH_SIZE = 8  # mlx-lm's default, below which it would not let the batch size fall


def run_alone(model: Any, completion: Completion) -> None:
    """Unlike a batch, this works with every kind of KV cache."""
    stepper = _Stepper(model)
    hooks = {"logits_processors": [stepper.hook_for(completion)], "sampler": stepper.sample}
    steps = generate_step(mx.array(completion.model_input), stepper, max_tokens=-1, **hooks)
    with wired_limit(model, [generation_stream]), closing(steps):
        while not completion.has_ended:
            next(steps)


def run_batch(model: Any, completions: list[Completion], max_batch_size: int) -> None:
    stepper = _Stepper(model)
    sizes = {"completion_batch_size": max_batch_size, "prefill_batch_size": min(max_batch_size, _PREFILL_BATCH_SIZE)}
    with closing(BatchGenerator(stepper, sampler=stepper.sample, max_tokens=limits.MAX_COUNT, **sizes)) as generator:
        hooks = [[stepper.hook_for(each)] for each in completions]
        uids = generator.insert([each.model_input for each in completions], logits_processors=hooks)
        unfinished = dict(zip(completions, uids, strict=True))
        while unfinished:
            generator.next()
            if ended := stepper.take_ended():
                generator.remove([unfinished.pop(each) for each in ended])


def run_with_drafts(model: Any, completion: Completion, draft_model: Any, num_draft_tokens: int) -> None:
    draws, drawn = Draws(completion), _UNUSED_TOKEN

    def draw(tokens: Any, logits: Any) -> Any:
        nonlocal drawn
        drawn = max(draws.draw(draws.output_in(tokens), logits).detail(0).token_id, _UNUSED_TOKEN)
        return logits[:, :1]

    options = {"logits_processors": [draw], "sampler": lambda _: mx.array([drawn], mx.uint32)}
    lengths = {"max_tokens": limits.MAX_COUNT, "num_draft_tokens": num_draft_tokens}
    steps = speculative_generate_step(mx.array(completion.model_input), model, draft_model, **options, **lengths)
    with wired_limit(model, [generation_stream]), closing(steps):
        while not completion.has_ended:
            draws.accept(next(steps)[0])


class _Stepper:
    """Stands for the model, to keep its logits whole: the processor hooks get single rows, and only tell whose."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._logits: Any = None  # [rows, positions, vocab], of the latest call
        self._rows: list[Completion] = []
        self._ended: list[Completion] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **named: Any) -> Any:
        self._logits = self._model(*args, **named)
        return self._logits

    def hook_for(self, completion: Completion) -> Callable[[Any, Any], Any]:
        def note_row(tokens: Any, logits: Any) -> Any:
            self._rows.append(completion)
            return logits[:, :1]

        return note_row

    def sample(self, _: Any) -> Any:
        """One step for all rows. Each has called its hook by now, in order."""
        rows, self._rows = self._rows, []
        if rows[0].has_ended:  # `generate_step` takes two steps before its first token. A batch has no such row
            return mx.array([_UNUSED_TOKEN], mx.uint32)
        step = rows[0].sampler.step(as_tensor(self._logits)[:, -1], rows)
        for row, completion in enumerate(rows):
            completion.accept(step, row)
        self._ended += [each for each in rows if each.has_ended]
        return mx.array(step.token_ids.clamp(min=_UNUSED_TOKEN).tolist(), mx.uint32)

    def take_ended(self) -> list[Completion]:
        ended, self._ended = self._ended, []
        return ended
