"""The tiny model as a GGUF file, against the embedded engine."""

import pickle

import gguf
import llama_cpp
import numpy as np
import pytest

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.hosts.llama_cpp import Llama
from logitsmith.telemetry import Telemetry, ValkeySink
from tests.hosts import parts
from tests.hosts.request_table import REQUESTS
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, check_log, comparable, logged
from tests_hosts.llama_cpp.gguf_files import convert

FLOAT32_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
OPTIONS = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False, **FLOAT32_CACHE}
DOUBT = {"seed": 5, "top_p": 0.9, "max_tokens": 24, "processors": {"doubt": {}}}
HELLO = [{"role": "user", "content": "hello"}]


class Drafts(llama_cpp.llama_speculative.LlamaDraftModel):
    """Two tokens of `known` and then a wrong one, or three wrong ones if the tokens so far are not its start."""

    known = ()

    def __call__(self, input_ids):
        self.calls = getattr(self, "calls", 0) + 1
        return np.array([*self.known[len(input_ids) :][:2], 1, 2, 3][:3], np.intc)


@pytest.fixture(scope="module")
def path(tiny, tmp_path_factory):
    return convert(tiny, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module", params=["plain", "drafts"])
def llama(request, path, valkey):
    drafts = Drafts() if request.param == "drafts" else None
    with Telemetry(ValkeySink(valkey.url)) as telemetry:
        yield Llama(path, processors=parts.PROCESSORS, telemetry=telemetry, draft_model=drafts, **OPTIONS)


@pytest.fixture(scope="module")
def plain(path):
    return Llama(path, processors=parts.PROCESSORS, chat_format="chatml", **OPTIONS)


def tokens(llama, prompt, **fields):
    llama(prompt, sampling_params=SamplingParams(**fields))
    return llama.last_result.choices[0].token_ids


def expect_drafts(llama, prompt, output):
    if llama.draft_model:
        llama.draft_model.known, llama.draft_model.calls = [*prompt, *output], 0


@pytest.mark.parametrize("each", REQUESTS, ids=lambda each: each.name)
def test_a_request_gives_what_it_gives_in_llm(llama, llm, each):
    (result,) = llm.generate([each.prompt], each.params)
    (choice,) = result.choices
    expect_drafts(llama, each.prompt, choice.token_ids)
    if choice.error:
        with pytest.raises(RuntimeError) as raised:
            llama(each.prompt, sampling_params=each.params)
        assert choice.error in str(raised.value)
    else:
        (reply,) = llama(each.prompt, sampling_params=each.params)["choices"]
        assert (reply["text"], reply["finish_reason"]) == (choice.text, choice.finish_reason)
        chunks = [chunk["choices"][0] for chunk in llama(each.prompt, sampling_params=each.params, stream=True)]
        assert "".join(chunk["text"] for chunk in chunks) == choice.text
        assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert comparable(llama.last_result.choices[0]) == comparable(choice)


def test_records_and_telemetry_are_those_of_the_tokens_kept(llama, valkey):
    output = expected.tokens(PROMPTS[0], DOUBT)
    expect_drafts(llama, PROMPTS[0], output)
    assert tokens(llama, PROMPTS[0], **DOUBT, extra_args=logged("r")) == output
    assert llama.last_result.choices[0].telemetry_lost == 0
    check_log(valkey, "r", PROMPTS[0], output)
    assert not llama.draft_model or llama.draft_model.calls == len(output) // 3


def test_a_stopping_criterion_leaves_no_record_of_the_token_that_it_drops(llama, valkey):
    criteria = llama_cpp.StoppingCriteriaList([lambda input_ids, _: len(input_ids) == len(PROMPTS[0]) + 3])
    params = SamplingParams(**DOUBT, extra_args=logged("c"))
    reply = llama(PROMPTS[0], sampling_params=params, stopping_criteria=criteria)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)
    check_log(valkey, "c", PROMPTS[0], expected.tokens(PROMPTS[0], DOUBT)[:3])


def test_logprobs_and_statistics_need_no_logits_all(plain):
    reply = plain(PROMPTS[0], sampling_params=SamplingParams(seed=1, max_tokens=4, logprobs=2, stats=True))
    (choice,), logprobs = plain.last_result.choices, reply["choices"][0]["logprobs"]
    rows = expected.logits(PROMPTS[0], choice.token_ids).log_softmax(1)
    assert logprobs["token_logprobs"] == pytest.approx(rows[range(4), choice.token_ids].tolist(), abs=1e-3)
    assert [max(top.values()) for top in logprobs["top_logprobs"]] == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
    assert [each.entropy for each in choice.details] == pytest.approx((-rows * rows.exp()).sum(1).tolist(), abs=1e-3)


def test_a_call_without_sampling_params_is_the_hosts_own_even_beside_an_open_stream(plain, path):
    stream = plain([1], sampling_params=SamplingParams(allowed_token_ids=[66]), stream=True)
    next(stream)
    stock = llama_cpp.Llama(str(path), chat_format="chatml", **OPTIONS)
    assert plain("abc", seed=3)["choices"] == stock("abc", seed=3)["choices"]
    assert (
        len({str(each.create_chat_completion(HELLO, seed=3, max_tokens=8)["choices"]) for each in (plain, stock)}) == 1
    )
    stream.close()
    assert plain.last_result.choices[0].finish_reason == "abort" and len(plain._our_sampler) == 0


def test_a_stream_goes_on_unchanged_after_another_call(llama):
    output = expected.tokens(PROMPTS[0], DOUBT)
    expect_drafts(llama, PROMPTS[0], output)
    stream = llama(PROMPTS[0], sampling_params=SamplingParams(**DOUBT, logprobs=0), stream=True)
    next(stream)
    result = llama.last_result
    for _ in stream:
        llama(PROMPTS[1], max_tokens=2)
    assert result.choices[0].token_ids == output


def test_a_chat_has_only_our_settings_and_may_stream(plain):
    params = SamplingParams(seed=2, structured_outputs={"regex": "é[a-z]{9}"}, logprobs=1)
    (reply,) = plain.create_chat_completion(HELLO, sampling_params=params)["choices"]
    result = plain.last_result
    assert reply["message"]["content"] == result.choices[0].text and len(reply["logprobs"]["content"]) == 12
    assert result.choices[0].token_ids == expected.tokens(result.prompt_token_ids, dict(params) | {"max_tokens": 12})
    chunks = plain.create_chat_completion(HELLO, sampling_params=params, stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == result.choices[0].text


def test_the_calls_own_limits_count_too(plain):
    params = SamplingParams(structured_outputs={"regex": "abcdef"}, max_tokens=5, stop="e")
    assert plain("x", max_tokens=2, sampling_params=params)["choices"][0]["text"] == "ab"
    assert plain("x", max_tokens=99, stop=["d"], sampling_params=params)["choices"][0]["text"] == "abc"
    assert len(tokens(plain, [1] * 253, ignore_eos=True)) == 3


@pytest.mark.parametrize("seed", [0, 7])
def test_the_hosts_seed_repeats_a_run_whose_requests_have_none_with_or_without_a_cache(path, seed):
    runs = []
    for cache in (None, llama_cpp.LlamaRAMCache()):
        llama = Llama(path, seed=seed, **OPTIONS)
        llama.set_cache(cache)
        runs.append([tuple(tokens(llama, prompt, max_tokens=8)) for prompt in PROMPTS[:2] * 3])
    assert runs[0] == runs[1] and len(set(runs[0])) == 6


def test_the_hosts_prompt_cache_spares_reading_a_prompt_again(path, monkeypatch):
    llama = Llama(path, processors=parts.PROCESSORS, **OPTIONS)
    llama.set_cache(llama_cpp.LlamaRAMCache())
    first = tokens(llama, PROMPTS[0], **DOUBT)
    tokens(llama, PROMPTS[1], **DOUBT)
    read, stock = [], llama.eval
    monkeypatch.setattr(llama, "eval", lambda given: read.append(len(given)) or stock(given))
    assert tokens(llama, PROMPTS[0], **DOUBT) == first and set(read) == {1}


def test_a_pickle_keeps_the_processors(plain):
    assert tokens(pickle.loads(pickle.dumps(plain)), PROMPTS[0], **DOUBT) == expected.tokens(PROMPTS[0], DOUBT)


def test_a_sentencepiece_vocabulary_has_its_spaces_and_bytes(tiny, tmp_path):
    pieces = ["▁tea", "▁", "t", "e", "a", "▁t", "▁te", "x" * 100]
    kinds = [gguf.TokenType.NORMAL] * len(pieces) + [gguf.TokenType.BYTE] * (255 - len(pieces))
    pieces += [f"<0x{byte:02X}>" for byte in range(255 - len(pieces))]

    def write_tokens(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*pieces, "<unk>", "</s>"])
        writer.add_token_types([*kinds, gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL])
        writer.add_unk_token_id(255)

    llama = Llama(convert(tiny, tmp_path / "pieces.gguf", write_tokens), chat_format="chatml", **OPTIONS)
    tea = {"logit_bias": {0: 100}, "max_tokens": 2}
    assert llama("tea", sampling_params=SamplingParams(**tea))["choices"][0]["text"] == " tea tea"
    reply = llama.create_chat_completion(HELLO, sampling_params=SamplingParams(**tea))
    assert reply["choices"][0]["message"]["content"] == "tea tea"
    long = SamplingParams(structured_outputs={"regex": "éx{100}"}, logit_bias={7: 100})
    assert llama("tea", sampling_params=long)["choices"][0]["text"] == "é" + "x" * 100


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({}, {"temperature": 0.8}, "temperature: must be set inside sampling_params"),
        ({}, {"logit_bias": {1: 2}}, "logit_bias: must be set inside sampling_params"),
        ({}, {"logits_processor": llama_cpp.LogitsProcessorList()}, "from_callable"),
        ({}, {"grammar": llama_cpp.LlamaGrammar.from_string('root ::= "a"')}, "use structured_outputs"),
        ({"n": 2}, {}, "n: must be 1"),
        ({"search": {"method": "beam"}}, {}, "cannot run in llama.cpp"),
        ({"prompt_logprobs": 1}, {}, "not available in llama.cpp"),
        ({"structured_outputs": {"regex": "("}}, {"stream": True}, "structured_outputs"),
        ({"processors": {"absent": {}}}, {"stream": True}, "must name a registered processor"),
    ],
)
def test_what_would_go_unused_is_refused_at_the_call(plain, fields, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        plain("a", sampling_params=SamplingParams(**fields), **arguments)
    with pytest.raises(InvalidRequest, match=message):
        plain.create_chat_completion(HELLO, sampling_params=SamplingParams(**fields), **arguments)


def test_a_chats_grammars_are_refused(plain):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    for arguments in (
        {"response_format": {"type": "json_object"}},
        *({"tools": tools, "tool_choice": each} for each in (tools[0], "required")),
    ):
        with pytest.raises(InvalidRequest, match="use structured_outputs"):
            plain.create_chat_completion(HELLO, sampling_params=SamplingParams(), **arguments)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "not empty"),
        (b"a", "must be text"),
        ([1, -1], "must be token ids"),
        (["a"], "must be token ids"),
        ([1] * 256, "must leave room for output"),
    ],
)
def test_a_bad_prompt_is_refused(plain, prompt, message):
    with pytest.raises(InvalidRequest, match=message):
        tokens(plain, prompt)


def test_finish_in_budget_keeps_the_calls_max_tokens(plain):
    language = {"regex": "a{2,}[0-9]{3}", "finish_in_budget": True}
    params = SamplingParams(structured_outputs=language, logit_bias={plain.tokenize(b"a", False)[0]: 100})
    (choice,) = plain.create_completion(PROMPTS[0], max_tokens=9, sampling_params=params)["choices"]
    assert choice["text"][:6] == "a" * 6 and choice["text"][6:].isdigit() and choice["finish_reason"] == "stop"
