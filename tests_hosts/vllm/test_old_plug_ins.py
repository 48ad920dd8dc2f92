import pytest
from vllm.exceptions import VLLMValidationError

from logitsmith.hosts.vllm.v1_plug_ins import V1_MODULE, load_plug_in, optional_module
from tests.hosts.parts import EOS, VOCAB
from tests.hosts.request_table import ours
from tests_hosts import expected
from tests_hosts.expected import PROMPTS
from tests_hosts.vllm import engines
from tests_hosts.vllm.both_routes import CHECKED, GREEDY

OLD = ["tests_hosts.vllm.old_plug_ins:CountUp", "tests_hosts.vllm.old_plug_ins:OnlyEven"]


def test_the_removed_module_comes_back_only_when_asked_for(host):
    if host != "latest":
        assert optional_module(V1_MODULE).__name__ == load_plug_in(OLD[0]).__base__.__module__.rpartition(".")[0]
        return
    with pytest.raises(ValueError, match="set LOGITSMITH_ALIAS_V1=1"):
        load_plug_in(OLD[0])


@pytest.mark.parametrize("route", [engines.PROCESSORS, engines.WORKER], ids=["Processors", "Worker"])
def test_they_run_unchanged_beside_ours(tiny, route):
    fields = [
        GREEDY | {"extra_args": {"count_by": 3}},
        CHECKED,
        {"temperature": 1, "extra_args": {"count_by": 5, **ours(typical_p=0.5)["extra_args"]}},
        GREEDY | {"extra_args": {"only_even": True}},
    ]
    with engines.running(tiny, route, {"processors": [*OLD, *expected.NAMES], "alias_v1": True}) as engine:
        with engine.preempting():
            outputs = engine.tokens(PROMPTS, *fields)
        with pytest.raises(VLLMValidationError, match="CountUp: count_by must be an integer"):
            engine.tokens(PROMPTS, {"extra_args": {"count_by": "three"}})
    assert outputs == [
        [(PROMPTS[0][-1] + 3 * count) % EOS for count in range(1, 11)],
        expected.tokens(PROMPTS[1], CHECKED),
        [(PROMPTS[2][-1] + 5 * count) % EOS for count in range(1, 11)],
        expected.tokens(PROMPTS[3], GREEDY | {"allowed_token_ids": range(0, VOCAB, 2)}),
    ]
