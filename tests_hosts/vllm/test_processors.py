import math
from dataclasses import fields as fields_of
from dataclasses import replace

import pytest
import torch
import vllm
from vllm.exceptions import VLLMValidationError

from logitsmith.hosts.vllm import Processors
from tests.hosts.parts import VOCAB
from tests.hosts.request_table import ours
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, logged
from tests_hosts.vllm import engines
from tests_hosts.vllm.both_routes import CHECKED, GREEDY, BothRoutes


@pytest.fixture(scope="module")
def engine(tiny, valkey, is_async):
    settings = {"processors": expected.NAMES, "valkey_url": valkey.url}
    options = {"logprobs_mode": "processed_logprobs", "max_logprobs": VOCAB}
    with engines.running(tiny, engines.PROCESSORS, settings, is_async=is_async, **options) as engine:
        yield engine


class TestRoute(BothRoutes):
    pass


def drawn_from(output):
    """vLLM's own account of each token's distribution."""
    rows = [
        [math.exp(step[token].logprob) if token in step else 0 for token in range(VOCAB)] for step in output.logprobs
    ]
    return torch.tensor(rows)


def test_the_host_is_the_one_asked_for(engine, host):
    assert vllm.__version__ == {"latest": "0.35.0"}.get(host, "0.32.0")
    assert hasattr(engine.runner, "req_states") == (host != "v1")


def test_vllm_draws_from_our_distribution(engine):
    fields = [
        {"temperature": 0.7, "top_p": 0.8, "min_p": 0.05, "extra_args": {"checksum": 1}},
        {"temperature": 1.6, "top_k": 40, "min_p": 0.01} | ours(typical_p=0.6),
        {"temperature": 0.8} | ours(top_n_sigma=1.5, dynatemp_range=0.5),
        {"temperature": 2.0, "extra_args": {"top_two": 1}},
    ]
    outputs = engine.complete(PROMPTS, *(each | {"logprobs": VOCAB, "max_tokens": 4} for each in fields))
    for prompt, output, each in zip(PROMPTS, outputs, fields, strict=True):
        wanted = expected.distributions(prompt, output.token_ids, each)
        torch.testing.assert_close(drawn_from(output), wanted, atol=1e-4, rtol=0)


def test_we_draw_where_vllm_would_cut_again(engine):
    fields = {"temperature": 2.0, "top_p": 0.9, "presence_penalty": 1} | ours(typical_p=0.2)
    first, second = engine.complete(PROMPTS[:1] * 2, *[fields | {"logprobs": 1, "max_tokens": 6}] * 2)
    wanted = expected.distributions(PROMPTS[0], first.token_ids, fields)
    assert wanted[range(len(wanted)), first.token_ids].min() > 0
    assert first.cumulative_logprob == 0
    assert first.token_ids != second.token_ids


def test_what_needs_the_worker_says_so(engine):
    with pytest.raises(VLLMValidationError, match="needs --worker-cls"):
        engine.tokens(PROMPTS, ours(penalty_last_n=4))


def test_a_batch_that_does_not_use_us_reads_nothing(engine, host, monkeypatch):
    """Tensors on the meta device raise when read, as a device's would sync."""
    stock, calls = Processors.apply, []

    def blind(self, logits, *ctx):
        names = [each.name for each in fields_of(*ctx) if torch.is_tensor(getattr(*ctx, each.name))] if ctx else []
        hidden = [replace(each, **{name: getattr(each, name).to("meta") for name in names}) for each in ctx]
        calls.append(stock(self, logits.to("meta"), *hidden))
        return logits

    engine.tokens([[1]], CHECKED | {"max_tokens": 1})  # its slot is the next to be used
    monkeypatch.setattr(Processors, "apply", blind)
    monkeypatch.setattr("logitsmith.hosts.vllm.plugin.step.PluginStep.apply", None)
    engine.tokens([[1]], {"temperature": 0.5, "max_tokens": 2, "extra_args": {"someone_elses": 1}})
    assert calls


def test_generation_goes_on_while_the_sink_is_down(engine, valkey):
    valkey.stop()
    try:
        fields = GREEDY | {"max_tokens": 3}
        assert engine.tokens([[1]], fields | {"extra_args": logged("lost")}) == [expected.tokens([1], fields)]
    finally:
        valkey.start()
