"""A line takes whatever the server takes, also in OpenAI's batch format."""

import json
from pathlib import Path

from openai.types import Completion
from openai.types.chat import ChatCompletion

from logitsmith.cli import _bodies
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.telemetry import read_jsonl
from tests import manual
from tests.engine.tiny import make_tokenizer, save_model

HI = [{"role": "user", "content": "hi"}]
FIXED = "--params", '{"ignore_eos": true, "seed": 1}'
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
CONSTANT = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}


def results(by="line"):
    return {each[by]: each for each in map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines())}


def dumped(*lines):
    return list(map(json.dumps, lines))


def batch(custom_id, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "another", **body}}


def prompt_of(result):
    return make_tokenizer().decode(result["prompt_token_ids"])


def test_a_lines_body_has_exactly_the_servers_fields():
    for ours, servers in ((_bodies.Chat, ChatRequest), (_bodies.PlainCompletion, CompletionRequest)):
        assert ours.model_json_schema()["properties"] == servers.model_json_schema()["properties"]


def test_the_servers_names_mean_what_ours_do_and_override_the_command(run_file):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    ours = {"messages": HI, "max_tokens": 6, "logprobs": 2, "output_ids": [5]}
    theirs = {"messages": parts, "max_completion_tokens": 6, "output_ids": [5], "stream": True, "user": "u"}
    lines = dumped(ours, theirs | {"logprobs": True, "top_logprobs": 2}, theirs | {"logprobs": 2}, theirs)
    assert run_file(lines, *FIXED, "--logprobs", "1")[0] == 0
    choices = [result["choices"][0] for _, result in sorted(results().items())]
    assert [choice["token_ids"] for choice in choices] == [choices[0]["token_ids"]] * 4
    assert [[len(entry["top"]) for entry in choice["logprobs"]] for choice in choices] == [[2] * 5] * 3 + [[1] * 5]


def test_formats_echo_truncation_and_lists_of_prompts(run_file):
    lines = dumped(
        {"messages": HI, "response_format": CONSTANT},
        {"prompt": "abc", "echo": True, "guided_choice": ["!"]},
        {"prompt": "abc", "truncate_prompt_tokens": 2},
        {"prompt": ["x", "y"], "custom_id": "both"},
    )
    assert run_file(lines, "--max-tokens", "40") == (0, ["5 of 5 requests done"])
    found = results()
    assert (json.loads(found[1]["choices"][0]["text"]), found[2]["choices"][0]["text"]) == (7, "abc!")
    assert prompt_of(found[3]) == "bc"
    listed = {each["prompt_index"]: prompt_of(each) for each in results("key").values() if "custom_id" in each}
    assert listed == {0: "x", 1: "y"}


def test_a_tool_call_is_closed_in_time_in_both_kinds_of_line(run_file, tmp_path):
    save_model(tmp_path / "long", max_position_embeddings=1024)
    in_time = {"json_object": True, "finish_in_budget": True}
    body = {"messages": HI, "tools": TOOLS, "tool_choice": "required", "structured_outputs": in_time, "seed": 1}
    assert run_file(dumped(body, batch("a", **body)), model="long", max_tokens="80")[0] == 0
    plain, wrapped = results()[1]["choices"][0], results()[2]["response"]["body"]["choices"][0]
    assert plain["finish_reason"] == wrapped["finish_reason"] == "tool_calls"
    calls = [[call["function"] for call in each["tool_calls"]] for each in (plain, wrapped["message"])]
    assert calls[0] == calls[1]
    assert {call["name"] for call in calls[0]} == {"f"}


def test_best_of_is_held_to_the_commands_n(run_file):
    status, err = run_file(dumped({"prompt": "a", "best_of": 2}, {"prompt": "a", "best_of": 3}), "--n", "2")
    assert (status, err[0].startswith("line 2: best_of: "), len(results()[1]["choices"])) == (1, True, 2)


def test_fields_that_need_the_vocabulary(run_file):
    assert run_file(dumped({"prompt": "a", "logit_bias": [["x", 100]], "ban_eos_token": True}))[0] == 0
    assert results()[1]["choices"][0]["text"] == "xxxx"


def test_only_a_batch_lines_completion_has_the_servers_default_length(run_file):
    lines = dumped({"prompt": "a", "user": "u"}, batch("a", prompt="a"))
    assert run_file(lines, *FIXED, "--max-model-len", "30", max_tokens=None)[0] == 0
    assert len(results()[1]["choices"][0]["token_ids"]) == 29
    assert results()[2]["response"]["body"]["usage"]["completion_tokens"] == 16


def test_messages_in_the_engines_terms_reach_the_template_unchanged(run_file):
    messages = [{"role": "developer", "content": "d"}]
    assert run_file(dumped({"messages": messages}, {"messages": messages, "user": "u"}))[0] == 0
    assert [prompt_of(results()[at]) for at in (1, 2)] == ["<turn>developer:d<end><turn>", "<turn>system:d<end><turn>"]


def test_a_batch_file_gets_openais_results_and_is_continued(run_file, model):
    chat = batch("chat", messages=HI, n=2, logprobs=True, top_logprobs=1, return_sampling_mask=True, top_k=2)
    lines = dumped({"messages": HI, "n": 2, "top_k": 2}, chat, batch("texts", prompt=["a", "bc"], prompt_logprobs=0))
    assert run_file(lines[:2], *FIXED)[0] == 0
    assert run_file(lines, *FIXED) == (0, ["3 of 3 requests done (2 in an earlier run)"])
    plain, chat, texts = (results()[at] for at in (1, 2, 3))
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("chat", None, 200)
    reply = ChatCompletion.model_validate(chat["response"]["body"])
    assert [choice.message.content for choice in reply.choices] == [choice["text"] for choice in plain["choices"]]
    assert (reply.model, reply.usage.completion_tokens, len(reply.choices[1].logprobs.content)) == (model, 8, 4)
    assert list(map(len, reply.choices[0].sampling_mask)) == [2] * 4
    reply = Completion.model_validate(texts["response"]["body"])
    assert [(choice.index, len(choice.prompt_logprobs)) for choice in reply.choices] == [(0, 1), (1, 2)]


def test_a_batch_line_that_fails_part_way_has_an_error_in_its_result(run_file):
    stuck = dumped(batch("stuck", prompt="a", allowed_token_ids=[2], bad_words_ids=[[2, 2]]))
    assert run_file(stuck)[0] == 1
    assert "failed in an earlier run" in run_file(stuck)[1][0]
    response, error = results()[1]["response"], results()[1]["error"]
    assert (response["status_code"], error["code"]) == (422, "generation_failed")
    assert response["body"]["error"]["message"] == error["message"] != ""


def test_refusals_use_the_lines_own_words(run_file):
    good = batch("a", prompt="a")
    bad = {
        "url: must be /v1/chat/completions or": good | {"url": "/v1/responses"},
        "method: must be POST": good | {"method": "GET"},
        "seed: unknown field (parameters go inside body)": good | {"seed": 1},
        "body: must be an object": good | {"body": "a"},
        "custom_id: must be text": good | {"custom_id": []},
        "max_completion_tokens: must be at least": {"messages": HI, "max_completion_tokens": -5},
        "guided_regex: ": {"prompt": "a", "guided_regex": "("},
        "output_ids: must be token ids": {"prompt": "a", "user": "u", "output_ids": [999]},
        "output_ids: cannot be used with tools": {"messages": HI, "tools": TOOLS, "output_ids": [5]},
        "output_ids: cannot be used with tools or": {"messages": HI, "separate_reasoning": True, "output_ids": [5]},
        "prompt: give either": {"prompt": "a", "messages": HI},
        "prompt: must be token ids": {"prompt": [["a", "b"]]},
        "gold: unknown field": {"prompt": "a", "gold": 1},
    }
    status, err = run_file(dumped(*bad.values()))
    assert (status, results()) == (1, {})
    for number, problem in enumerate(bad, start=1):
        assert any(line.startswith(f"line {number}: {problem}") for line in err), problem


def test_lines_in_the_servers_words_are_logged_under_their_keys(run_file):
    assert run_file(dumped(batch("a", messages=HI), {"prompt": "a", "user": "u"}), "--telemetry-file", "log")[0] == 0
    assert {trace.req_id for trace in read_jsonl("log")} == set(results("key"))


def test_the_manuals_batch_file_runs(run_file):
    assert run_file(manual.blocks("docs/request-files.md", "json")[1].encode())[0] == 0
    assert set(results("custom_id")) == {"q1"}


def test_the_manuals_table_runs_as_a_chat_and_keeps_its_column(run_file):
    table = manual.blocks("docs/request-files.md", "csv")[0].encode()
    assert run_file(table, "--input-format", "csv", "--keep", "answer,id", "--system", "s")[0] == 0
    result = results("id")["q1"]
    assert result["kept"] == {"answer": "Paris", "id": "q1"}
    assert prompt_of(result) == "<turn>system:s<end><turn>user:What is the capital of France?<end><turn>"
