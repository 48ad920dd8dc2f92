"""Plain steps leave their tokens in a backlog. No caller can tell."""

import gc
import sys
from itertools import count

import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.sampler.pipeline.backlog import MAX_STEPS

SIZE = 50
PARAMS = SamplingParams(frequency_penalty=0.5, top_p=0.9, logprobs=1)


def sampler_of(rows, **options):
    sampler = Sampler(SIZE, seed=0, **options)
    for row in range(rows):
        sampler.add(row, PARAMS)
    return sampler


def logits_for(rows, seed=0):
    return torch.randn(rows, SIZE, generator=torch.Generator().manual_seed(seed))


def traced(call, on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line(frame)
        return trace

    earlier = sys.gettrace()
    gc.disable()  # or a collection's callbacks and finalisers would be traced as lines of the call
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
        gc.enable()


def lines_in_a_step(rows):
    sampler, logits, ids, lines = sampler_of(rows), logits_for(rows), list(range(rows)), []
    sampler.step(logits, ids)
    traced(lambda: sampler.step(logits, ids), lines.append)
    return len(lines)


def test_no_python_runs_for_each_row_while_the_batch_is_unchanged():
    assert lines_in_a_step(200) == lines_in_a_step(2)


INTERRUPTIONS = {
    "nothing": lambda sampler: None,
    "rewind": lambda sampler: sampler.rewind(1, 2, seed=5),
    "commit": lambda sampler: sampler.commit([1], [[3, 4]]),
    "sync": lambda sampler: sampler.sync(1, [7]),
    "another batch": lambda sampler: sampler.step(logits_for(2), [2, 0]),
    "no commit": lambda sampler: sampler.step(logits_for(3), range(3), commit=False),
    "drafts": lambda sampler: sampler.step(logits_for(4), range(3), drafts={1: [2]}),
    "verify": lambda sampler: sampler.verify(logits_for(4), range(3), {1: [2]}),
    "a failed row": lambda sampler: sampler.step(logits_for(3).index_fill(0, torch.tensor(2), torch.nan), range(3)),
    "a fork": lambda sampler: (saved := sampler.snapshot(0), sampler.remove(1), sampler.restore(1, saved)),
}


@pytest.mark.parametrize("steps", [3, MAX_STEPS, MAX_STEPS + 1])
@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_any_call_finds_the_outputs_up_to_date(interruption, steps):
    outputs = []
    for backend in ("cpu", "portable"):  # which has no backlog
        sampler = sampler_of(3, backend=backend)
        for seed in range(2 * steps):
            if seed == steps:
                INTERRUPTIONS[interruption](sampler)
            sampler.step(logits_for(3, seed), range(3))
        outputs.append([list(sampler.snapshot(row).output_ids) for row in range(3)])
    assert outputs[0] == outputs[1]
    assert len(outputs[0][0]) >= 2 * steps


@pytest.mark.parametrize("before", [1, MAX_STEPS - 1])
def test_an_interrupt_at_any_line_leaves_each_slot_in_step_with_its_output(before):
    logits, ids = logits_for(3), range(3)
    for line in count():
        sampler, seen = sampler_of(3), count()
        for _ in range(before):
            sampler.step(logits, ids)

        def interrupt(frame, seen=seen, line=line):
            if frame.f_code.co_filename.endswith(("backlog.py", "state.py")) and next(seen) == line:
                raise KeyboardInterrupt

        try:
            traced(lambda sampler=sampler: sampler.step(logits, ids), interrupt)
            break
        except KeyboardInterrupt:
            pass
        sampler.step(logits, ids)
        fresh = Sampler(SIZE)
        for row in ids:
            fresh.restore(row, sampler.snapshot(row))
        assert torch.equal(sampler.probabilities(logits, ids), fresh.probabilities(logits, ids))
        assert torch.equal(sampler.step(logits, ids).token_ids, fresh.step(logits, ids).token_ids)
    assert line > 5
