"""Two tensor-parallel ranks, with no overlap, that take every request."""

import pytest

from tests.hosts import parts
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, check_log, logged
from tests_hosts.sglang.server import running
from tests_hosts.sglang.table import in_sglang

DOUBT = {"seed": 5, "top_p": 0.9, "max_tokens": 12, "processors": {"doubt": {}}}
BY_RANK = [f"tests_hosts.sglang.by_rank:{name}" for name in ("FailsOnOneRank", "DiffersByRank")]


@pytest.fixture(scope="module")
def server(tiny, valkey):
    variables = {"LOGITSMITH_SGLANG": "all", "LOGITSMITH_PROCESSORS": " ".join([*parts.PROCESSORS, *BY_RANK])}
    variables |= {"LOGITSMITH_VALKEY_URL": valkey.url, "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with running(tiny, variables, "--tp-size=2", "--disable-overlap-schedule") as server:
        yield server


def test_a_request_that_does_not_opt_in_is_ours_too(server):
    (output,) = server.tokens(PROMPTS, {"sampling_seed": 3, "top_p": 0.9, "max_new_tokens": 10})
    assert output == expected.tokens(PROMPTS[0], {"seed": 3, "top_p": 0.9})


def test_ranks_agree_with_or_without_a_seed_and_one_of_them_logs(server, valkey):
    unseeded = in_sglang({"processors": {"checksum": {}}, "max_tokens": 12}, **logged("u"))
    outputs = server.tokens(PROMPTS, in_sglang(DOUBT), unseeded)
    assert outputs[0] == expected.tokens(PROMPTS[0], DOUBT) and parts.obeys_checksum(PROMPTS[1], outputs[1])
    check_log(valkey, "u", PROMPTS[1], outputs[1])


@pytest.mark.parametrize(
    ("name", "cause"), [("fails_on_one_rank", "on another rank"), ("differs_by_rank", "drew different tokens")]
)
def test_a_request_fails_on_all_ranks_if_they_disagree(server, name, cause):
    params = in_sglang({"processors": {name: {}}, "ignore_eos": True})
    response = server.post("/generate", {"input_ids": [1], "sampling_params": params})
    assert response.status_code == 500 and cause in response.text
    assert len(server.tokens(PROMPTS, in_sglang({"ignore_eos": True}))[0]) == 6
