"""Features that move a row between the kernels and the portable back end give what they give on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import cycle, islice

import numpy as np
import pytest

from logitsmith import Processor, SamplingParams
from logitsmith.kernels.state import MAX_LAG
from tests.kernels.gpu.watching import Watch
from tests.kernels.harness import Target, effort
from tests.records.parts import SIZE, Cooler, Flatten, Recorder

CPU = Target("cpu")
PENALISED = {"seed": 4, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 2, "stats": True}
IDS = ["plain", "featured"]


class Switcher(Processor):
    """Sets in turn what the kernels do, what they leave to the portable back end, and nothing."""

    name = "switcher"

    def edit(self, history, edits):
        turns = [{"top_k": 3, "temperature": 2}, {"typical_p": 0.6}, {}, {}, {"temperature": 0}]
        if settings := turns[len(history.output_ids) % len(turns)]:
            edits.set(**settings)


FEATURES = {
    "set": {"processors": {"switcher": {}}},
    "records": {"processors": {"recorder": {}}, "top_p": 0.9},
    "records_and_set": {"processors": {"cooler": {"stop_at": 2}}},
    "mirostat": {"mirostat": 2, "mirostat_tau": 3},
    "late_mirostat": {"mirostat": 2, "mirostat_tau": 3, "temperature": 1.5, "temperature_last": True},
    "adaptive_p": {"adaptive_target": 0.2, "min_p": 0.01},
    "after_truncation": {"processors": {"flatten": {}}, "top_k": 5},
    "sampling_mask": {"return_sampling_mask": True, "top_p": 0.8},
}
each_feature = pytest.mark.parametrize("fields", FEATURES.values(), ids=FEATURES)


class Run:
    """A request with the feature, beside one that the kernels always take. The methods return what a caller sees."""

    def __init__(self, target, fields):
        self.target, self.generator = target, np.random.default_rng(0)
        self.sampler = target.sampler(SIZE, processors=[Switcher, Recorder, Cooler, Flatten])
        self.sampler.add("plain", SamplingParams(top_p=0.9, **PENALISED), prompt_ids=[1])
        self.sampler.add("featured", SamplingParams(**PENALISED, **fields), prompt_ids=[1])

    def logits(self, rows):
        """The same few tokens are likely at every step, so that counts matter."""
        return self.target.tensor(self.generator.standard_normal((rows, SIZE)) + 5 * (np.arange(SIZE) < 6))

    def steps(self, batches, drafts=None):
        """Nothing is read until the last step, so the host trails the device wherever it may."""
        more = sum(map(len, (drafts or {}).values()))
        steps = [self.sampler.step(self.logits(len(ids) + more), ids, drafts=drafts) for ids in batches]
        assert not any(step.errors for step in steps)
        return [[step.stopped, [asdict(step.detail(row)) for row in range(len(step.token_ids))]] for step in steps]

    def hosted_step(self, final):
        """The host's draw is the largest logit that it is handed."""
        processed = self.sampler.process(self.logits(2), IDS, final=final)
        assert not processed.row_errors and not self.sampler.commit(IDS, processed.logits.argmax(1))
        return [processed.drawn_rows, processed.row_stops, processed.logits.tolist()]

    def history(self):
        snapshots = [self.sampler.snapshot(request_id) for request_id in IDS]
        return [[snapshot.output_ids.tolist(), snapshot.records] for snapshot in snapshots]


def _leaves(value, path=""):
    """`pytest.approx` takes nothing nested."""
    if isinstance(value, Mapping | Sequence) and not isinstance(value, str):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield path, value


def agree(gpu, fields, script):
    with Watch() as watch:
        seen = script(Run(gpu, fields))
    assert "draw" in watch.names
    assert dict(_leaves(seen)) == pytest.approx(dict(_leaves(script(Run(CPU, fields)))), abs=1e-4)


@each_feature
def test_steps_in_changing_company(gpu, fields):
    batches = list(islice(cycle([IDS, ["featured"], ["plain"], ["plain"], IDS[::-1], IDS]), effort(6 * MAX_LAG, 7)))
    agree(gpu, fields, lambda run: [run.steps(batches), run.history()])


@each_feature
def test_drafts_and_a_rewind(gpu, fields):
    def script(run):
        seen = [run.steps([IDS]), run.steps([IDS], drafts={"featured": [2]})]
        run.sampler.commit(["featured"], [[2, 3]])
        run.sampler.rewind("featured", 1)
        return [seen, run.steps([IDS]), run.history()]

    agree(gpu, fields, script)


@each_feature
def test_process_between_steps(gpu, fields):
    agree(gpu, fields, lambda run: [run.hosted_step(False), run.steps([IDS]), run.hosted_step(True), run.history()])
