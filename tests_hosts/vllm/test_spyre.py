"""`Processors` in vllm-spyre's own wrapper and input batch, driven as its model runner drives them."""

import random

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs

from logitsmith.hosts.vllm import Processors
from tests.hosts.parts import VOCAB
from tests_hosts import expected
from tests_hosts.vllm import releases
from tests_hosts.vllm.both_routes import CHECKED, GREEDY

ROWS = 4


class Runner:
    def __init__(self, config):
        with pytest.MonkeyPatch.context() as patch:  # on the path for good, it would take over as vLLM's platform
            patch.syspath_prepend(releases.UNPACKED / "spyre")
            from vllm_spyre.v1.sample.spyre_logits_processor import build_logitsprocs_for_cb
            from vllm_spyre.v1.worker import spyre_input_batch

        device, self._state = torch.device("cpu"), spyre_input_batch.SamplingRequestState
        wrappers = build_logitsprocs_for_cb(config, device, False, False, ROWS, [Processors])
        self.batch = spyre_input_batch.SamplingInputBatch(ROWS, 64, device, False, VOCAB, wrappers)
        self.wrapper, self.running = self.batch.logitsprocs_wrappers[-1], {}

    def prefill(self, name, prompt, fields):
        """The new request is sampled alone, in row 0, wherever it sits in the batch."""
        params = vllm.SamplingParams(**fields)
        state = self.running[name] = self._state(req_id=name, prompt_token_ids=prompt, sampling_params=params)
        self.wrapper.set_prefill_index(self.batch.add_request(state))
        self._sample([state])
        return state.output_token_ids

    def decode(self):
        self._sample(sorted(self.running.values(), key=lambda state: self.batch.req_id_to_index[state.req_id]))

    def finish(self, name):
        self.batch.remove_request(self.running.pop(name).req_id)
        self.batch.refresh_metadata()

    def _sample(self, states):
        self.batch.refresh_metadata()
        rows = [expected.logits(state.prompt_token_ids, [*state.output_token_ids, 0])[-1] for state in states]
        for state, token in zip(states, self.wrapper.apply(torch.stack(rows)).argmax(1).tolist(), strict=True):
            state.output_token_ids.append(token)


def test_each_request_equals_its_solo_run_under_churn(tiny, valkey):
    settings = {"logitsmith": {"processors": expected.NAMES, "valkey_url": valkey.url}}
    runner = Runner(EngineArgs(tiny, max_model_len=64, additional_config=settings).create_engine_config())
    chance, requests = random.Random(0), {}
    for number in range(80):
        if len(runner.running) < ROWS and (not runner.running or chance.random() < 0.5):
            name, prompt = f"spyre-{number}", [number, 3]
            fields = chance.choice([GREEDY, GREEDY | {"extra_args": expected.logged(name, checksum=1)}, CHECKED])
            requests[name] = prompt, fields, runner.prefill(name, prompt, fields)
        elif chance.random() < 0.4:
            runner.finish(chance.choice(sorted(runner.running)))
        else:
            runner.decode()
    assert len(requests) > 3 * ROWS
    for name, (prompt, fields, output) in requests.items():
        wanted = expected.tokens(prompt, fields | {"max_tokens": len(output)})
        assert output[: len(wanted)] == wanted
        if "req_id" in fields.get("extra_args", ()):
            expected.check_log(valkey, name, prompt, output)
