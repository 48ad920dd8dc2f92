"""A real model and an example processor, in every engine; and the manual's recipe, over HTTP."""

import json
import os
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from examples.prompt_boost import PromptBoost
from logitsmith import LLM, SamplingParams
from logitsmith.hosts.transformers import decode
from logitsmith.telemetry import read_valkey
from tests import manual
from tests_hosts import processes
from tests_hosts.vllm import engines
from tests_hosts.vllm.releases import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"processors": [f"{ROOT}/examples/prompt_boost.py:PromptBoost"]}
PAGE = "docs/vllm.md"
TEXTS = [
    "The ferry to Skarn leaves from the north pier at ten past seven, weather permitting. To get to Skarn, you",
    "Mix two cups of rye flour with a spoon of salt and leave it by the stove overnight. In the morning you",
    "Our cat Bramble sleeps on the warm router all day and hunts moths in the hall by night. Most cats",
    "The third bridge over the river was built of iron in a dry summer, and it still carries trams. A bridge",
]
LENGTH = 12
BOOSTED = {"temperature": 0, "max_tokens": LENGTH, "extra_args": {"prompt_boost": '{"boost": 6}'}}
SCORED = {"temperature": 0, "max_tokens": LENGTH, "logprobs": 5, "repetition_penalty": 1.2, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return tokenizer(TEXTS).input_ids


@pytest.fixture(scope="module")
def embedded(prompts):
    llm = LLM(MODEL, dtype="float32", processors=[PromptBoost], kv_cache_tokens=1024)
    plain, boosted = (
        [list(result.choices[0].token_ids) for result in llm.generate(prompts, SamplingParams(**fields))]
        for fields in (BOOSTED | {"extra_args": None}, BOOSTED)
    )
    assert all(map(list.__ne__, plain, boosted))
    return boosted


@pytest.fixture(scope="module")
def in_vllm(prompts):
    """For each route, the boosted tokens and the outputs of requests that do not use logitsmith."""

    def run(route):
        with engines.running(MODEL, route, SETTINGS, max_num_batched_tokens=16) as engine, engine.preempting():
            return engine.tokens(prompts, *[BOOSTED] * 4), engine.complete(prompts, *[SCORED] * 4)

    return {"Processors": run(engines.PROCESSORS), "Worker": run(engines.WORKER)}


def test_transformers_gives_the_same_tokens(tokenizer, embedded):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    options = {"sampling_params": SamplingParams(**BOOSTED), "processors": [PromptBoost]}
    output = model.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), custom_generate=decode, **options)
    assert output[:, -LENGTH:].tolist() == embedded


@pytest.mark.parametrize("route", ["Processors", "Worker"])
def test_vllm_gives_the_same_tokens(in_vllm, embedded, route):
    assert in_vllm[route][0] == embedded


def test_the_workers_greedy_tokens_and_logprobs_are_those_of_vllms_sampler(in_vllm):
    for stock, ours in zip(in_vllm["Processors"][1], in_vllm["Worker"][1], strict=True):
        assert ours.token_ids == stock.token_ids
        for wanted, got in zip(stock.logprobs, ours.logprobs, strict=True):
            assert [(token, entry.rank) for token, entry in got.items()] == [(t, e.rank) for t, e in wanted.items()]
            assert [e.logprob for e in got.values()] == pytest.approx([e.logprob for e in wanted.values()], abs=1e-4)


@pytest.fixture(scope="module")
def server(valkey, tmp_path_factory):
    """The manual's first command, with the options that a small CPU machine needs."""
    command = manual.blocks(PAGE, "sh")[0].replace("\\\n", " ")
    variables, arguments = map(shlex.split, command.split("vllm serve"))
    port = processes.free_port()
    arguments = ["--model", *arguments, "--host=127.0.0.1", f"--port={port}", *_flags(engines.CRAMPED)]
    environment = os.environ | dict(each.split("=") for each in variables) | {"LOGITSMITH_VALKEY_URL": valkey.url}
    environment["LOGITSMITH_PROCESSORS"] += " tests_hosts.vllm.gated:Gated"
    log = tmp_path_factory.mktemp("server") / "log"
    with processes.serving(["-m", "vllm.entrypoints.openai.api_server", *arguments], environment, log):
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def _flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        yield {True: f"--{flag}", False: f"--no-{flag}"}[value] if isinstance(value, bool) else f"--{flag}={value}"


def complete(server, prompt, xargs, **fields):
    body = {"vllm_xargs": xargs, "return_token_ids": True}
    fields = {"temperature": 0, "max_tokens": LENGTH} | fields
    return server.completions.create(model=MODEL, prompt=prompt, extra_body=body, **fields).choices


def test_http_gives_the_same_tokens(server, prompts, embedded):
    assert [choice.token_ids for choice in complete(server, prompts, BOOSTED["extra_args"])] == embedded


def test_the_manuals_client_runs(server, valkey, capsys):
    code = "\n".join(manual.blocks(PAGE)).replace("valkey://127.0.0.1:6379/0", valkey.url)
    exec(code.replace("http://127.0.0.1:8000/v1", str(server.base_url)), {})
    text, entropies = capsys.readouterr().out.rsplit("[", 1)
    assert text.strip()
    assert min(map(float, entropies.strip("]\n").split())) > 0


def test_the_log_is_whole_when_the_reply_comes(server, valkey):
    for length in (5, 3):
        (choice,) = complete(server, TEXTS[0], {"req_id": "http", "entropy": True}, max_tokens=length)
        trace = read_valkey(valkey.url, "http", delete=True)
        assert len(trace) == len(choice.token_ids) == length
        assert trace.entropy.min() > 0 == trace.log_z.max()


@pytest.mark.parametrize(
    ("xargs", "message"),
    [
        ({"prompt_boost": json.dumps({"boost": 1000})}, "extra_args.prompt_boost.boost"),
        ({"logitsmith": json.dumps({"temperature": 1})}, "is applied by vLLM"),
        ({"logitsmith": json.dumps({"bad_words_ids": [[10**6]]})}, "bad_words_ids"),
    ],
)
def test_bad_arguments_are_a_400_and_the_server_lives(server, xargs, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(server, "a", xargs)
    assert complete(server, "a", {}, max_tokens=1)[0].token_ids


def test_the_server_answers_others_during_a_slow_prepare_and_then_refuses_it(server, tmp_path):
    """On a blocked loop, the other request would get its answer only after this one had missed its deadline."""
    assert complete(server, "a", {}, max_tokens=1)[0].token_ids
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(complete, server, "a", {"gated": json.dumps({"folder": str(tmp_path)})})
        while not (tmp_path / "began").exists() and not slow.done():
            time.sleep(0.01)
        assert complete(server, "a", {}, max_tokens=1)[0].token_ids
        (tmp_path / "go").touch()
        with pytest.raises(openai.BadRequestError, match=r"gated: .*as asked"):
            slow.result()
