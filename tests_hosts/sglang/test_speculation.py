"""A server that speculates. Its verifying needs SGLang's compiled kernels, so only the refusal runs."""

from tests_hosts.sglang.server import running
from tests_hosts.sglang.table import in_sglang


def test_a_request_that_opts_in_is_refused(tiny):
    with running(tiny, {"LOGITSMITH_SGLANG": "1"}, "--speculative-algorithm=NGRAM") as server:
        response = server.post("/generate", {"input_ids": [1], "sampling_params": in_sglang({"dry_multiplier": 1})})
    assert response.status_code == 400 and "under speculative decoding" in response.text
