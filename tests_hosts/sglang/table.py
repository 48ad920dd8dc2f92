"""The table of requests that every host must agree on, in SGLang's terms."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.hosts.request_table import LENGTH, REQUESTS, Outcome

_RENAMED = {"seed": "sampling_seed", "min_tokens": "min_new_tokens", "max_tokens": "max_new_tokens"}
_SAME = {"temperature", "top_k", "top_p", "min_p", "logit_bias", "repetition_penalty", "frequency_penalty"}
_SAME |= {"presence_penalty", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"}

# Stop strings are SGLang's, whose rules are ours only for plain text and no `min_tokens`.
TAKEN = [each for each in REQUESTS if "stop" not in each.fields or each.name == "a stop string"]


def in_sglang(fields, **custom_params):
    theirs = {_RENAMED.get(name, name): value for name, value in fields.items() if name in _SAME or name in _RENAMED}
    ours = {name: value for name, value in fields.items() if name not in _SAME and name not in _RENAMED}
    return {"max_new_tokens": LENGTH, **theirs, "custom_params": {"logitsmith": json.dumps(ours), **custom_params}}


def last_events(server, requests):
    """The requests go at once, as streams, so that one that fails still shows its tokens."""

    def send(request):
        body = {"input_ids": request.prompt, "sampling_params": in_sglang(request.fields), "stream": True}
        lines = server.post("/generate", body).text.splitlines()
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")][-1]

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send, requests))


def outcome(event):
    """A request that fails is handed one more token, which is no part of its output."""
    kind = event["meta_info"]["finish_reason"]["type"]
    return Outcome(event["output_ids"][:-1], "error") if kind == "abort" else Outcome(event["output_ids"], kind)
