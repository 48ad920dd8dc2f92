"""The prefix cache: exact to the token, within its budget, and apart for each salt."""

import contextlib
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith import LLM, InvalidRequest, SamplingParams
from logitsmith.engine.blocks.manager import BlockManager, BlockTable
from logitsmith.engine.model.cache import BLOCK, KVCache
from tests.engine.tiny import counting_passes, random_prompts, save_model
from tests.leaks import assert_idle

PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, seed=1, logprobs=0)


def run(llm, prompt, params=PARAMS):
    """The result, checked against how much of the prompt the model has read."""
    with counting_passes(llm) as sizes:
        (result,) = llm.generate(prompt, params)
    assert sizes[0] == len(result.prompt_token_ids) - result.cached_tokens
    return result


@pytest.mark.parametrize("shared", [0, 1, 31, 32, 33, 64, 69, 70])
def test_a_prompt_is_read_only_from_where_it_differs(make_llm, shared):
    llm, cold, (first,) = make_llm(), make_llm(prefix_cache=False), random_prompts(70)
    second = [*first[:shared], 257, 3, 4]
    for engine in (llm, cold):
        assert run(engine, first).cached_tokens == 0
    ours, theirs = run(llm, second), run(cold, second)
    assert (ours.cached_tokens, theirs.cached_tokens) == (shared, 0)
    assert ours.choices[0].token_ids == theirs.choices[0].token_ids
    logprobs = [[detail.logprob for detail in result.choices[0].details] for result in (ours, theirs)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    assert run(llm, first).cached_tokens == 69  # the last token is read for its logits
    assert not cold._engine._scheduler.blocks._idle


def test_the_next_turn_reuses_the_reply_too(llm):
    reply = llm.tokenizer.encode("Fine, thank you. And you?<end>")
    messages = [{"role": "user", "content": "How are you today, my old friend?"}]
    options = {"chat_template_kwargs": {"speaker": "assistant:"}}
    first = run(llm, {"messages": messages, **options}, SamplingParams(processors={"script": {"tokens": reply}}))
    messages += [{"role": "assistant", "content": first.choices[0].text}, {"role": "user", "content": "Well."}]
    assert run(llm, {"messages": messages, **options}).cached_tokens == len(first.prompt_token_ids) + len(reply) - 1


def test_a_running_request_shares_its_prompt(llm):
    (prompt,) = random_prompts(70)
    stream = llm.stream(prompt, PARAMS.replace(max_tokens=100))
    next(stream)
    assert llm.generate([*prompt, 257], PARAMS)[0].cached_tokens == 70
    stream.close()


def test_only_equal_salts_share(llm):
    (prompt,) = random_prompts(40)
    salts = [None, "a", "b", "", "a", None, "\ud800"]
    cached = [run(llm, {"prompt": prompt, "cache_salt": salt}).cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 0, 39, 39, 0]
    with pytest.raises(InvalidRequest, match="cache_salt: must be text"):
        llm.generate({"prompt": prompt, "cache_salt": 1})


def test_prompt_logprobs_are_still_whole(llm):
    (prompt,) = random_prompts(70)
    first, second = (run(llm, prompt, PARAMS.replace(prompt_logprobs=1)) for _ in range(2))
    assert second.cached_tokens == 0
    assert second.prompt_details == first.prompt_details


def test_it_gives_way_to_running_requests_and_keeps_what_was_used_last(make_llm):
    llm, (old, used, new) = make_llm(kv_cache_tokens=5 * BLOCK), random_prompts(50, 50, 80)
    for prompt in (used, old, used, new):
        run(llm, prompt)
    assert [run(llm, prompt).cached_tokens for prompt in (used, old)] == [49, 0]
    assert not llm._engine.counts().preemptions


def test_sequences_that_share_a_prompt_hold_it_once(make_llm):
    llm, (prompt,) = make_llm(kv_cache_tokens=7 * BLOCK, speculation=False), random_prompts(100)
    run(llm, prompt)
    with counting_passes(llm) as sizes:
        llm.generate([[*prompt, token] for token in range(4)], PARAMS)
    assert sizes == [4] * 6


@pytest.mark.parametrize("prefill_tokens", [8, 512])
@pytest.mark.parametrize("length", [3, 31, 32, 40])
def test_a_token_that_overflows_spoils_no_other_request_and_no_answer(tmp_path, length, prefill_tokens):
    model, bad = save_model(tmp_path, tie_word_embeddings=False), 257
    with torch.no_grad():
        model.model.embed_tokens.weight[bad] = torch.nan
    model.save_pretrained(tmp_path)
    llm, (start,) = LLM(tmp_path, prefill_tokens=prefill_tokens), random_prompts(length)
    params = SamplingParams(max_tokens=8, temperature=0, n=2)
    healthy = [[*start, 5, 6], [*start[:2], 77], start]
    expected = LLM(tmp_path, prefix_cache=False, speculation=False).generate(healthy, params)
    for _ in range(2):
        errors = [choice.error for choice in llm.generate([*start, bad, *range(20)], params)[0].choices]
        assert errors == ["the logits hold NaN or plus infinity"] * 2
        prediction = [*expected[2].choices[0].token_ids[:2], bad, bad]
        assert llm.generate(start, params.replace(prediction=prediction)) == expected[2:]
        assert llm.generate(healthy, params) == expected
    assert_idle(llm._engine)


def test_an_interrupt_at_any_line_of_the_bookkeeping_leaves_the_engine_usable(make_llm):
    llm, (prompt,) = make_llm(kv_cache_tokens=4 * BLOCK), random_prompts(30)
    each = [PARAMS.replace(n=2, logprobs=None), SamplingParams(search={"method": "beam", "width": 2}, max_tokens=4)]
    lines = {}

    def generate(interrupt_at=None):
        def trace(frame, event, _):
            place = frame.f_code.co_filename, frame.f_lineno
            if not place[0].endswith(("manager.py", "tree.py", "searches.py")):
                return None
            lines[place] = None
            if place == interrupt_at:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            return [[choice.token_ids for choice in result.choices] for result in llm.generate([prompt] * 2, each)]
        finally:
            sys.settrace(None)

    expected = generate()
    assert len(lines) > 100
    for place in list(lines):
        with contextlib.suppress(KeyboardInterrupt):
            generate(interrupt_at=place)
        assert_idle(llm._engine)
    assert generate() == expected


EVENTS = st.tuples(
    st.sampled_from(["open", "open", "read", "read", "read", "release", "compact"]),
    st.integers(0, 3),  # the sequence
    st.integers(1, 90),  # a length
    st.lists(st.integers(0, 90), max_size=2),  # where its tokens differ from the others'
    st.sampled_from(["one scope", "another"]),
)


@settings(max_examples=150)
@given(st.lists(EVENTS, min_size=10, max_size=40))
def test_under_any_use_each_position_holds_its_own_prefix(events):
    shape = types.SimpleNamespace(num_hidden_layers=1, num_key_value_heads=1, head_dim=1)
    manager, live = BlockManager(KVCache(shape, 7 * BLOCK, torch.float64, torch.device("cpu"))), {}
    keys = manager.cache.keys[0][:, 0, :, 0]

    def mark(table, tokens, at):
        return float(hash((table.scope, *tokens[: at + 1])) % 2**40)

    for action, name, length, changes, scope in events:
        if action == "open" and name not in live:
            table, tokens = BlockTable(scope), [int(at in changes) for at in range(length)]
            if manager.open(table, tokens, length - 1):
                live[name] = table, tokens
        elif action == "read" and name in live:
            table, tokens = live[name]
            manager.reuse(table, tokens, len(tokens) - 1)
            end = min(table.length + length, len(tokens))
            for at in range(table.length, end):
                assert table.blocks[at // BLOCK].holders == 1
                keys[table.blocks[at // BLOCK].place, at % BLOCK] = mark(table, tokens, at)
            manager.extend(table, tokens, end)
        elif action == "release" and name in live:
            manager.release(live.pop(name)[0])
        elif action == "compact":
            manager.compact()
            assert all(block.place <= 1.25 * len(manager._held) for block in manager._held)
        for table, tokens in live.values():
            held = keys[[block.place for block in table.blocks]].flatten()[: table.length].tolist()
            assert held == [mark(table, tokens, at) for at in range(table.length)]
        places = [*manager._empty, *(block.place for block in (*manager._held, *manager._idle))]
        assert sorted(places) == list(range(7))
    for table, _ in live.values():
        manager.release(table)
    for scope in ("one scope", "another"):
        manager.forget_scope(scope)
    assert (len(manager._empty), manager._tree._children) == (7, {})
