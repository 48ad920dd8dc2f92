"""One server, with overlap scheduling, that reads prompts in chunks and retracts a request every few steps."""

import pytest
import torch

from logitsmith import SamplingParams
from tests.hosts import parts
from tests.hosts.parts import VOCAB
from tests.hosts.request_table import LONG, Request, by_name, outcomes_in_llm
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, check_log, logged
from tests_hosts.sglang import server as sglang_server
from tests_hosts.sglang.table import TAKEN, in_sglang, last_events, outcome

GREEDY = {"temperature": 0, "max_tokens": 10}
DOUBT = {"seed": 5, "top_p": 0.9, "max_tokens": 24, "processors": {"doubt": {}}}
STOCK = {"temperature": 0, "max_new_tokens": 10}
IN_BUDGET = {"structured_outputs": {"regex": "[a-z]+[0-9]{3}", "finish_in_budget": True}}
LETTERS = parts.tokenizer_with_end()


@pytest.fixture(scope="module")
def server(tiny, valkey):
    variables = {"LOGITSMITH_SGLANG": "1", "LOGITSMITH_PROCESSORS": " ".join(parts.PROCESSORS)}
    variables |= {"LOGITSMITH_VALKEY_URL": valkey.url, "SGLANG_TEST_RETRACT": "1"}
    with sglang_server.running(tiny, variables, "--chunked-prefill-size=16", "--disable-radix-cache") as running:
        assert running.post("/generate", {"text": "a"}).ok
        yield running


def test_the_table_of_requests_gives_what_it_gives_in_llm(server, llm):
    events = last_events(server, TAKEN)
    assert by_name(TAKEN, map(outcome, events)) == by_name(TAKEN, outcomes_in_llm(llm, TAKEN))


def test_records_survive_retraction_beside_a_request_that_is_not_ours(server):
    stock, *ours = server.generate(PROMPTS, STOCK | {"max_new_tokens": 30, "ignore_eos": True}, *[in_sglang(DOUBT)] * 3)
    assert any(reply["meta_info"]["num_retractions"] for reply in ours)
    assert [reply["output_ids"] for reply in ours] == [expected.tokens(each, DOUBT) for each in PROMPTS[1:]]
    assert stock["output_ids"][:10] == expected.tokens(PROMPTS[0], GREEDY)


def test_finish_in_budget_keeps_max_new_tokens(server, llm):
    fields = IN_BUDGET | {"seed": 1, "max_tokens": 9, "logit_bias": {LETTERS.encode("a")[0]: 100}}
    (reply,) = server.generate(PROMPTS[:1], in_sglang(fields))
    assert reply["output_ids"] == llm.generate(PROMPTS[:1], SamplingParams(**fields))[0].choices[0].token_ids
    assert reply["meta_info"]["finish_reason"]["reason"] == "budget"


def test_a_processors_name_turns_it_on_and_other_keys_are_left_alone(server):
    (output,) = server.tokens(PROMPTS, STOCK | {"custom_params": {"checksum": True, "other": 1}})
    assert parts.obeys_checksum(PROMPTS[0], output)


def test_unseeded_requests_differ_and_keep_their_random_numbers(server):
    outputs = server.tokens(LONG[:1] * 4, *[in_sglang({"processors": {"lucky_number": {}}, "max_tokens": 12})] * 4)
    assert outputs == [output[:2] * 6 for output in outputs]
    assert len(set(map(tuple, outputs))) == 4


def test_each_choice_has_its_own_state(server):
    params = in_sglang({"seed": 1, "processors": {"checksum": {}}}) | {"n": 3}
    outputs = [each["output_ids"] for each in server.post("/generate", _body(params)).json()]
    assert len(set(map(tuple, outputs))) == 3
    assert all(parts.obeys_checksum(PROMPTS[0], output) for output in outputs)


@pytest.mark.parametrize("neighbours", [[], [STOCK | {"regex": "[0-9]{9}"}]], ids=["alone", "mixed"])
def test_sglangs_grammar_and_our_rules_both_hold(server, neighbours):
    params = in_sglang({"seed": 1, "no_repeat_ngram_size": 1, "max_tokens": 9}) | {"regex": "[a-f]{6}"}
    replies = server.generate([[1], [2]], params, *neighbours)
    assert sorted(replies[0]["text"]) == list("abcdef")
    assert all(reply["text"].isdigit() for reply in replies[1:])


@pytest.mark.parametrize("neighbours", [[], [STOCK]], ids=["alone", "mixed"])
def test_logprobs_are_sglangs_after_the_temperature(server, neighbours):
    fields = {"seed": 2, "temperature": 0.5, "top_k": 5, "processors": {"checksum": {}}}
    asked = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [7], "logprob_start_len": 0}
    replies = server.generate(PROMPTS, in_sglang(fields), *neighbours, **asked)
    for prompt, reply, temperature in zip(PROMPTS, replies, (0.5, 1), strict=False):
        output, info = reply["output_ids"], reply["meta_info"]
        rows = (expected.logits(prompt, output) / temperature).log_softmax(1)
        assert [token for _, token, _ in info["output_token_logprobs"]] == output
        given = torch.tensor([logprob for logprob, _, _ in info["output_token_logprobs"]])
        assert given == pytest.approx(rows[range(len(output)), output], abs=1e-3)
        assert [[token for _, token, _ in top] for top in info["output_top_logprobs"]] == rows.topk(3).indices.tolist()
        assert [top[0][0] for top in info["output_token_ids_logprobs"]] == pytest.approx(rows[:, 7].tolist(), abs=1e-3)
        assert len(info["input_token_logprobs"]) == len(prompt)


@pytest.mark.parametrize("grammar", [{}, {"regex": "[a-z]{20}"}], ids=["free", "under its grammar"])
@pytest.mark.parametrize("position", [0, 2])
def test_a_fault_is_a_500_with_its_cause_and_the_server_lives(server, position, grammar):
    response = server.post("/generate", _body(in_sglang({"processors": {"fail_at": {"position": position}}}) | grammar))
    assert response.status_code == 500 and "'fail_at' failed: RuntimeError: as asked" in response.text
    assert server.tokens(PROMPTS, in_sglang(GREEDY)) == [expected.tokens(PROMPTS[0], GREEDY)]


def test_a_processor_can_stop_a_request_under_sglangs_grammar(server):
    fields = {"allowed_token_ids": LETTERS.encode("a"), "repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    stopped, _ = server.generate(PROMPTS, in_sglang(fields) | {"regex": "[a-z]{20}"}, STOCK | {"regex": "[0-9]{9}"})
    assert (stopped["text"], stopped["meta_info"]["finish_reason"]["type"]) == ("aaa", "stop")


def test_minus_one_is_a_seed_as_it_is_in_sglang(server):
    first, second = server.tokens(PROMPTS[:1] * 2, *[in_sglang({"seed": -1})] * 2)
    assert first == second


def test_a_fault_in_the_step_after_the_end_changes_nothing(server):
    fields = GREEDY | {"processors": {"fail_at": {"position": 3}}}
    output = expected.tokens(PROMPTS[0], fields | {"max_tokens": 3})
    assert server.tokens(PROMPTS, in_sglang(fields | {"stop_token_ids": output[-1:]})) == [output]


def test_a_processors_stop_has_its_reason_and_cuts_no_text(server):
    text = "low_confidence!"  # the reason, at which SGLang would cut the text if that were given as `matched`
    fields = {"processors": {"golden_token_injector": {"expected_token_ids": LETTERS.encode(text + "more")}}}
    fields |= {"confidence_stop": {"threshold": 99, "window": len(text)}}
    (event,) = last_events(server, [Request("", [1], fields | {"max_tokens": 40})])
    assert event["text"] == text
    assert event["meta_info"]["finish_reason"] == {"type": "stop", "matched": None, "reason": "low_confidence"}


def test_each_token_has_its_record_when_the_reply_comes(server, valkey):
    fields = {"temperature": 0.5, "max_tokens": 12, "processors": {"checksum": {}}}
    bare = {"temperature": 0.5, "max_new_tokens": 12, "custom_params": logged("r3")}
    outputs = server.tokens(PROMPTS, *(in_sglang(fields, **logged(f"r{row}")) for row in range(3)), bare)
    for row, output in enumerate(outputs):
        check_log(valkey, f"r{row}", PROMPTS[row], output, 0.5)


def test_the_step_after_a_stop_leaves_no_record(server, valkey):
    output = expected.tokens(PROMPTS[0], GREEDY)[:2]
    assert server.tokens(PROMPTS, in_sglang(GREEDY | {"stop_token_ids": output[1:]}, **logged("s"))) == [output]
    check_log(valkey, "s", PROMPTS[0], output)


def test_an_aborted_request_frees_its_id_and_its_key(server, valkey):
    endless = in_sglang({"ignore_eos": True, "max_tokens": 450}, **logged("gone"))
    with server.post("/generate", _body(endless, rid="same", stream=True), stream=True) as response:
        lines = response.iter_lines()
        next(lines)
        server.post("/abort_request", {"rid": "same"})
        assert b'"abort"' in b"".join(lines)
    reply = server.post("/generate", _body(in_sglang(DOUBT, **logged("gone")), rid="same")).json()
    assert reply["output_ids"] == expected.tokens(PROMPTS[0], DOUBT)
    check_log(valkey, "gone", PROMPTS[0], reply["output_ids"])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (in_sglang({"top_n_sigma": -1}), "top_n_sigma: must be at least"),
        (in_sglang({"tpo_p": 1}), "tpo_p: unknown field"),
        (in_sglang({"edited_by": "nothing"}), "unknown field"),
        (in_sglang({"bad_words_ids": [[VOCAB]]}), "bad_words_ids"),
        (in_sglang({"structured_outputs": {"regex": "("}}), "structured_outputs"),
        (in_sglang(IN_BUDGET | {"stop": ["a"]}), "stop: cannot be used with finish_in_budget"),
        (in_sglang(IN_BUDGET) | {"regex": "a+"}, "finish_in_budget cannot be used with SGLang's grammar"),
        (in_sglang(IN_BUDGET | {"max_tokens": 3}), "max_tokens: must be at least 4"),
        (in_sglang({"processors": {"absent": {}}}), "must name a registered processor"),
        (in_sglang({"processors": {"fail_at": {"position": -1}}}), "cannot fail before it starts"),
        (in_sglang({"search": {"method": "beam"}}), "cannot run in SGLang"),
        (in_sglang({"stats": True}), "log them with a req_id"),
        (in_sglang({"confidence_stop": {"threshold": 1}}) | {"regex": "a+"}, "changed by SGLang's grammar"),
        (in_sglang({}) | {"beam_width": 2}, "under beam search"),
        (in_sglang({}, **logged("r")) | {"n": 2}, "needs n=1"),
        ({"custom_params": {"logitsmith": '{"top_p": 0.5}'}}, "is a parameter of SGLang's"),
        ({"custom_params": {"logitsmith": "{"}}, "extra_args.logitsmith"),
    ],
)
def test_a_bad_request_is_a_400(server, params, message):
    response = server.post("/generate", _body(params))
    assert response.status_code == 400 and message in response.text


def _body(params, **more):
    return {"input_ids": PROMPTS[0], "sampling_params": params, **more}
