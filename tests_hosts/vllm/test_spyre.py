"""`Processors` in the wrapper and input batch of vllm-spyre and of its successor, driven as their runners do."""

import importlib
import random

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs

from logitsmith.hosts.vllm import Processors
from logitsmith.hosts.vllm.shared import SharedSampler
from tests.hosts.parts import VOCAB
from tests_hosts import expected
from tests_hosts.vllm import releases
from tests_hosts.vllm.both_routes import CHECKED, GREEDY

ROWS = 4
FOLDERS = {"vllm_spyre": "spyre", "sendnn_inference": "sendnn"}  # where each package is unpacked


class Runner:
    def __init__(self, config, package):
        with pytest.MonkeyPatch.context() as patch:  # on the path for good, it would take over as vLLM's platform
            patch.syspath_prepend(releases.UNPACKED / FOLDERS[package])
            wrapping = importlib.import_module(f"{package}.v1.sample.spyre_logits_processor")
            spyre_input_batch = importlib.import_module(f"{package}.v1.worker.spyre_input_batch")

        device, self._state = torch.device("cpu"), spyre_input_batch.SamplingRequestState
        wrappers = wrapping.build_logitsprocs_for_cb(config, device, False, False, ROWS, [Processors])
        self.batch = spyre_input_batch.SamplingInputBatch(ROWS, 64, device, False, VOCAB, wrappers)
        self.wrapper, self.running, self.paused = self.batch.logitsprocs_wrappers[-1], {}, {}

    def prefill(self, name, prompt, fields):
        """The new request is sampled alone, in row 0, wherever it sits in the batch."""
        params = vllm.SamplingParams(**fields)
        state = self.running[name] = self._state(req_id=name, prompt_token_ids=prompt, sampling_params=params)
        self.wrapper.set_prefill_index(self.batch.add_request(state))
        self._sample([state])
        return state.output_token_ids

    def decode(self):
        self._sample(sorted(self.running.values(), key=lambda state: self.batch.req_id_to_index[state.req_id]))

    def pause(self, name):
        """The wrapper puts the row's instance aside, and tells it nothing."""
        self.paused[name] = self.running.pop(name)
        self.batch.pause_request(name)
        self.batch.refresh_metadata()

    def resume(self, name):
        self.running[name] = self.paused.pop(name)
        self.batch.resume_request(self.running[name])
        self.batch.refresh_metadata()

    def finish(self, name):
        del (self.paused if name in self.paused else self.running)[name]
        self.batch.remove_request(name)
        self.batch.refresh_metadata()

    def _sample(self, states):
        self.batch.refresh_metadata()
        rows = [expected.logits(state.prompt_token_ids, [*state.output_token_ids, 0])[-1] for state in states]
        for state, token in zip(states, self.wrapper.apply(torch.stack(rows)).argmax(1).tolist(), strict=True):
            state.output_token_ids.append(token)


@pytest.fixture
def config(tiny, valkey):
    settings = {"logitsmith": {"processors": expected.NAMES, "valkey_url": valkey.url}}
    return EngineArgs(tiny, max_model_len=64, additional_config=settings).create_engine_config()


@pytest.mark.parametrize("package", list(FOLDERS))
def test_each_request_equals_its_solo_run_under_churn(config, valkey, package):
    runner, chance, requests, resumed = Runner(config, package), random.Random(0), {}, 0
    can_pause = package == "sendnn_inference"
    for number in range(160):
        has_room = len(runner.running) < ROWS
        if has_room and (not runner.running or chance.random() < 0.4):
            name, prompt = f"{package}-{number}", [number, 3]
            fields = chance.choice([GREEDY, GREEDY | {"extra_args": expected.logged(name, checksum=1)}, CHECKED])
            requests[name] = prompt, fields, runner.prefill(name, prompt, fields)
        elif has_room and runner.paused and chance.random() < 0.5:
            runner.resume(chance.choice(sorted(runner.paused)))
            resumed += 1
        elif can_pause and chance.random() < 0.2:
            runner.pause(chance.choice(sorted(runner.running)))
        elif chance.random() < 0.4:
            runner.finish(chance.choice(sorted(runner.running | runner.paused)))
        else:
            runner.decode()
    assert len(requests) > 3 * ROWS and (resumed > ROWS or not can_pause)
    for name, (prompt, fields, output) in requests.items():
        wanted = expected.tokens(prompt, fields | {"max_tokens": len(output)})
        assert output[: len(wanted)] == wanted
        if "req_id" in fields.get("extra_args", ()):
            expected.check_log(valkey, name, prompt, output)


def test_a_request_that_ends_while_paused_leaves_the_sampler(config):
    """The wrapper then drops the row's instance, with no update."""
    runner, sampler = Runner(config, "sendnn_inference"), SharedSampler.of(config, "cpu").sampler
    runner.prefill("a", [1], CHECKED)
    runner.pause("a")
    assert len(sampler) == 1
    runner.finish("a")
    assert len(sampler) == 0
