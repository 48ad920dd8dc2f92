"""A grammar that is too slow, large or deep is refused or fails alone, with the cause."""

import itertools
import os
import resource
import sys

import pytest
import torch

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.params import limits
from logitsmith.params.errors import Overloaded
from logitsmith.processors import work
from logitsmith.processors.grammar import budget, compiler, masks, pool, process, runner
from logitsmith.processors.grammar.child import matchers
from logitsmith.processors.grammar.child.resources import MEMORY_BYTES
from logitsmith.sampler.admission import preparation
from tests.processors.children import PATIENCE, is_running, until
from tests.processors.toy import Toy

WORDS = {"json": {"type": "string", "pattern": r"^(\S+\s+){0,40}\S+$", "maxLength": 250}}
AMBIGUOUS = {"grammar": "start: text\ntext: text text | /[a-z ]/"}
HIDDEN_RUN = "[a-z]{10}(1[a-z]*|0" + ".*" * 20_000 + ")"  # llguidance works on it only once the output gets there


def optional(count):
    return {"json": {"type": "object", "properties": {f"{number:x}": {} for number in range(count)}}}


def enum(name, count=20_000):
    return SamplingParams(structured_outputs={"json": {"enum": [f"{name}{number}" for number in range(count)]}})


@pytest.fixture(scope="module")
def toy():
    return Toy()


@pytest.fixture
def sampler(tokenizer):
    return Sampler(len(tokenizer), eos_token_ids=[tokenizer.eos_token_id], tokenizer=tokenizer)


def step(sampler, ids):
    return sampler.step(torch.zeros(len(ids), sampler.vocabulary.size), ids, commit=False)


def grammar_of(sampler, params):
    return sampler._admission._planner.plan(params).prepared[0].result().grammar


def test_resuming_a_costly_pattern_breaks_no_copy_of_it(sampler, tokenizer):
    params = SamplingParams(structured_outputs=WORDS)
    sampler.add("neighbour", params, output_ids=tokenizer.encode('"A'))
    sampler.add("resumed", params, output_ids=tokenizer.encode('"The small lamp gives a warm light'))
    assert not step(sampler, ["resumed", "neighbour"]).errors
    sampler.add("new", SamplingParams(structured_outputs=WORDS), output_ids=tokenizer.encode('"B'))
    assert not step(sampler, ["resumed", "neighbour", "new"]).errors


@pytest.mark.parametrize(("choices", "most_tokens"), [(1, 100), (256, 30)])
def test_a_grammar_that_keeps_getting_slower_fails_early_and_alone(sampler, tokenizer, choices, most_tokens):
    slow, running = SamplingParams(structured_outputs=AMBIGUOUS), list(range(choices))
    for choice in running:
        sampler.add(choice, slow, choice=choice)
    sampler.add("other", SamplingParams(structured_outputs={"regex": "[a-z ]+"}))
    for token in tokenizer.encode(" little lamps" * most_tokens)[:most_tokens]:
        errors = step(sampler, [*running, "other"]).errors
        assert "other" not in errors and all("too slow" in cause for cause in errors.values())
        running = [choice for choice in running if choice not in errors]
        sampler.commit([*running, "other"], [token] * (len(running) + 1))
    assert not running


def test_a_budget_forgives_a_spike_and_is_not_saved_up():
    own = budget.Budget(1000)

    def affords(seconds):
        own.begin_step(1, has_neighbours=True)
        own.charge(seconds, 1)
        return not own.is_overdrawn

    assert all(affords(seconds) for seconds in [0.19, *[0.001] * 1000, 0.15, 0.009])
    assert not affords(0.15)


@pytest.mark.parametrize("has_neighbours", [False, True])
def test_the_cap_on_all_a_requests_rows_holds_only_beside_others(has_neighbours):
    own = budget.Budget(1000)
    own.begin_step(256, has_neighbours=has_neighbours)
    for _ in range(256):
        own.charge(0.003, 1)
    assert own.is_overdrawn == has_neighbours


@pytest.mark.parametrize(
    ("rows", "seconds", "has_neighbours"), [(256, 0.001, True), (1024, 0.001, True), (1, 0.1, False)]
)
def test_ordinary_masks_for_many_rows_and_slow_ones_that_hold_up_nobody_are_afforded(rows, seconds, has_neighbours):
    own = budget.Budget(1000)
    for _ in range(20):
        own.begin_step(rows, has_neighbours=has_neighbours)
        assert not any(own.charge(seconds, 1) for _ in range(rows))


@pytest.mark.parametrize("can_fork", [True, False], ids=["replies in batches", "one by one"])
def test_a_mask_that_would_take_minutes_fails_only_its_own_sequence(monkeypatch, can_fork):
    monkeypatch.setattr(process, "CAN_FORK", can_fork)
    monkeypatch.setattr(compiler, "SMALL_SECONDS", PATIENCE)  # so that all share a runner
    monkeypatch.setattr(compiler, "SMALL_BYTES", 2**30)
    monkeypatch.setattr(pool, "MAX_SHARED_RUNNERS", 1)
    toy, params = Toy(), SamplingParams(structured_outputs={"regex": HIDDEN_RUN})
    toy.start(b"12", request="before", structured_outputs={"regex": "1234"})
    toy.sampler.add("stuck", params, output_ids=[*b"abcdefghij0"])
    toy.sampler.add("same", params, output_ids=[*b"abcdefghij1"])
    errors = step(toy.sampler, ["before", "stuck", "same"]).errors
    assert list(errors) == ["stuck"] and "one token took over 0.2 s" in errors["stuck"]
    toy.sampler.commit(["before", "same"], b"3a")
    assert toy.allowed("before") == {ord("4")} and toy.eos[0] in toy.allowed("same")


def test_many_choices_do_not_multiply_the_wait_for_such_a_mask(toy):
    params = SamplingParams(structured_outputs={"regex": HIDDEN_RUN})
    for choice in range(64):
        toy.sampler.add(choice, params, output_ids=[*b"abcdefghij0"])
    assert len(step(toy.sampler, range(64)).errors) == 64
    assert grammar_of(toy.sampler, params).runner().process.starts <= 3


def test_nor_do_quick_rows_between_them(monkeypatch):
    monkeypatch.setattr(compiler, "SMALL_SECONDS", PATIENCE)
    monkeypatch.setattr(compiler, "SMALL_BYTES", 2**30)
    monkeypatch.setattr(pool, "MAX_SHARED_RUNNERS", 1)
    toy, stuck = Toy(), SamplingParams(structured_outputs={"regex": HIDDEN_RUN})
    for row in range(0, 16, 2):
        toy.start(b"1", request=row, structured_outputs={"regex": "123"})
        toy.sampler.add(row + 1, stuck, output_ids=[*b"abcdefghij0"])
    assert list(step(toy.sampler, range(16)).errors) == list(range(1, 16, 2))
    assert grammar_of(toy.sampler, stuck).runner().process.starts <= 3


def test_499_optional_properties_are_served(toy):
    toy.start(structured_outputs=optional(499))
    for byte in b'{"1":1,"1f2":2}':
        assert toy.allows(byte)
        toy.sampler.commit(["a"], [byte])
    assert toy.allows("<eos>")


@pytest.mark.parametrize(
    ("language", "reason"),
    [
        (optional(700), "too many of its parts could come next"),
        ({"json": {"properties": optional(700)["json"]["properties"]}}, "too many of its parts could come next"),
        ({"json": {"type": "object", "properties": {"a": optional(700)["json"]}, "required": ["a"]}}, "too many"),
        ({"grammar": 'start: /[a-z]/ "ab" loop\nloop: loop "y"'}, "no text fits it"),
    ],
)
def test_a_grammar_that_would_fail_at_once_is_refused(toy, language, reason):
    with pytest.raises(InvalidRequest, match=f"^structured_outputs: .*({reason})"):
        toy.start(structured_outputs=language)


def test_a_grammar_that_takes_too_long_to_compile_is_refused(toy, monkeypatch):
    monkeypatch.setattr(limits, "PREPARE_SECONDS", 0.2)
    with pytest.raises(InvalidRequest, match=r"^structured_outputs: is too complex: preparing it takes over 0\.2 s"):
        toy.start(structured_outputs={"regex": ".*" * 100_000})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_grammar_that_takes_too_much_memory_ends_only_its_own_process(toy, monkeypatch):
    new_process = pool.Pool.new_process

    def with_little_memory(self):
        process = new_process(self)
        process.start()
        limit = resource.prlimit(process._pid, resource.RLIMIT_AS)
        resource.prlimit(process._pid, resource.RLIMIT_AS, (limit[0] - MEMORY_BYTES * 9 // 10, limit[1]))
        return process

    monkeypatch.setattr(pool.Pool, "new_process", with_little_memory)
    with pytest.raises(InvalidRequest, match="preparing it takes over 512 MiB"):
        toy.start(structured_outputs={"regex": ".*" * 100_000})


def linked(name, count, body):
    rules = (f"{name}{n}:" + body % f"{name}{n + 1}" for n in range(count))
    return {"grammar": "\n".join([f"start: {name}0", *rules, f'{name}{count}: "1"'])}


def referring(count):
    schemas = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(count)} | {str(count): {"const": 1}}
    return {"json": {"$defs": schemas, "$ref": "#/$defs/0"}}


@pytest.mark.parametrize(
    "language",
    [referring(8000), linked("R", 17_000, "%s"), linked("r", 3700, "(" * 27 + "%s" + ")" * 27)],
    ids=range(3),
)
def test_the_deepest_grammars_within_the_size_limit_are_served(toy, language):
    toy.start(structured_outputs=language)
    assert toy.allows_only("1")


def test_slow_grammars_hold_up_no_other_work_and_end_when_nobody_waits(monkeypatch):
    monkeypatch.setattr(work, "_TRIAL_SECONDS", (0.001, 0.1, None))  # so an ordinary grammar needs a second attempt
    toy, slow, call = Toy(), [], compiler._call
    toy.sampler._admission.preparer._seconds = PATIENCE

    def watched(process, *arguments):
        if compiler.current_work().trial_seconds is None:
            process.start()
            slow.append(process._pid)
        return call(process, *arguments)

    monkeypatch.setattr(compiler, "_call", watched)
    futures = [toy.sampler.prepare(SamplingParams(structured_outputs=optional(20_000 + more))) for more in range(4)]
    until(lambda: len(slow) >= preparation.WORKERS)
    toy.start(no_repeat_ngram_size=2, dry_multiplier=1, structured_outputs=optional(100))
    assert all(future.cancel() for future in reversed(futures))
    until(lambda: not any(map(is_running, slow)) and not toy.sampler._admission.preparer.lanes._jobs)


def test_only_a_grammar_that_proves_slow_gets_a_lower_priority(monkeypatch):
    monkeypatch.setattr(compiler, "SMALL_SECONDS", 0)  # so that each keeps the process that compiled it
    toy, niceness = Toy(), []
    toy.sampler._admission.preparer._seconds = PATIENCE
    for name, first_trial in (("a", 0.001), ("b", PATIENCE)):
        monkeypatch.setattr(work, "_TRIAL_SECONDS", (first_trial, None))
        niceness.append(os.getpriority(os.PRIO_PROCESS, grammar_of(toy.sampler, enum(name, 5000))._own_process._pid))
    assert niceness == [min(os.nice(0) + 5, 19), os.nice(0)]


def test_the_cache_counts_a_large_grammars_process_and_ends_it_on_eviction(monkeypatch):
    monkeypatch.setattr(preparation, "CACHE_BYTES", 50 * 2**20)
    monkeypatch.setattr(compiler, "SMALL_SECONDS", 0)
    monkeypatch.setattr(work, "_TRIAL_SECONDS", (None,))
    toy, pids = Toy(), []
    toy.sampler._admission.preparer._seconds = PATIENCE
    for name in "abcd":
        grammar = grammar_of(toy.sampler, enum(name))
        assert grammar.nbytes > 15 * 2**20
        pids.append(grammar._own_process._pid)
    cached = len(toy.sampler._admission.preparer._cache)
    assert 1 <= cached <= 3
    until(lambda: sum(map(is_running, pids)) == cached)


def test_large_grammars_that_requests_hold_are_bounded_too(monkeypatch):
    monkeypatch.setattr(compiler, "SMALL_SECONDS", 0)
    monkeypatch.setattr(preparation, "CACHE_BYTES", 0)
    toy = Toy()
    toy.sampler.add("a", enum("a", 5))
    monkeypatch.setattr(pool, "MAX_LARGE_BYTES", 1.5 * sum(pool.pool_of(toy.sampler.vocabulary)._large.values()))
    with pytest.raises(Overloaded, match="fill the memory"):
        toy.sampler.add("b", enum("b", 5))
    toy.sampler.remove("a")
    toy.sampler.add("b", enum("b", 5))


def test_a_full_runner_serves_its_sequences_and_ends_with_them(monkeypatch):
    toy = Toy()
    toy.start(b"1", structured_outputs={"regex": "123"})
    monkeypatch.setattr(runner, "FULL_BYTES", -1)
    assert toy.allows_only("2")
    pid = toy.sampler._sequences["a"].sparse[0].processor.parser.runner.process._pid
    toy.start(b"12", request="b", structured_outputs={"regex": "123"})
    toy.sampler.commit(["a"], b"2")
    assert toy.allowed("a") == toy.allowed("b") == {ord("3")} and is_running(pid)
    toy.sampler.remove("a")
    until(lambda: not is_running(pid))


def test_full_runners_are_bounded_together_and_a_rebuilt_one_is_left_alone(sampler, tokenizer, monkeypatch):
    monkeypatch.setattr(runner, "FULL_BYTES", 2**20)
    monkeypatch.setattr(runner, "MAX_SURPLUS_BYTES", 6 * 2**20)
    sampler.add(
        "a", SamplingParams(structured_outputs={"regex": r"[\p{L} ]{1,100000}"})
    )  # each token adds lexer states
    own = sampler._sequences["a"].sparse[0].processor.parser.runner
    for token in tokenizer.encode(" information" * 100):
        sampler.commit(["a"], [token])
        assert not step(sampler, ["a"]).errors and own.surplus <= runner.MAX_SURPLUS_BYTES
    assert 1 < own.process.starts < 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_long_outputs_do_not_count_against_a_runners_memory():
    toy, output = Toy(), [*b'{"a":[', *b"[1,2]," * 5000]
    params = SamplingParams(structured_outputs={"json_object": True})
    for choice in range(8):
        toy.sampler.add(choice, params, output_ids=output)
    own = grammar_of(toy.sampler, params).runner()
    before, _ = resource.prlimit(own.process._pid, resource.RLIMIT_AS)
    assert not step(toy.sampler, range(8)).errors and not own.is_full
    assert resource.prlimit(own.process._pid, resource.RLIMIT_AS)[0] > before + 200 * 8 * len(output)


def test_lists_of_phrases_are_not_charged_for_the_index_that_they_share(sampler):
    schema = SamplingParams(structured_outputs=optional(3))
    first = grammar_of(sampler, schema)
    for number in range(30):
        sampler.prepare(SamplingParams(banned_phrases=[f"word{number}"])).result(PATIENCE)
    assert grammar_of(sampler, schema.replace(seed=1)) is first
    assert sum(size for _, size in sampler._admission.preparer._cache.values()) < 4 * 2**20


def test_requests_that_keep_lagging_share_one_credit_and_cost_no_other_its_own():
    slow, spiky, steady = [budget.Budget(1000) for _ in range(32)], budget.Budget(1000), budget.Budget(1000)
    overdrawn = []
    for spike in (0.1, 0.05, 0.001, 0.05):
        seconds = dict.fromkeys(slow, 0.013) | {spiky: spike, steady: 0.009}
        for each in seconds:
            each.begin_step(1, has_neighbours=True)
            each.charge(seconds[each], 1)
        budget.share_credit(seconds)
        overdrawn.append([each for each in seconds if each.is_overdrawn])
    assert overdrawn == [[], [], slow, []]


def test_separate_requests_that_keep_getting_slower_fail_on_a_share_of_the_credit(sampler, tokenizer):
    running, credits = list(range(8)), []
    for request in running:
        sampler.add(request, SamplingParams(structured_outputs=AMBIGUOUS))
    sampler.add("other", SamplingParams(structured_outputs={"regex": "[a-z ]+"}))
    for token in tokenizer.encode(" little lamps" * 50):
        errors = step(sampler, [*running, "other"]).errors
        assert "other" not in errors and all("too slow" in cause for cause in errors.values())
        credits += [sampler._sequences[request].sparse[0].processor.parser.budget.credit for request in errors]
        running = [request for request in running if request not in errors]
        sampler.commit([*running, "other"], [token] * (len(running) + 1))
    assert len(credits) == 8 and min(credits) < budget.CREDIT_SECONDS


def test_many_rows_of_one_grammar_are_spread_over_the_runners(monkeypatch):
    monkeypatch.setattr(compiler, "SMALL_SECONDS", PATIENCE)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    toy = Toy()
    for row in range(64):
        toy.start(b"1" * (row % 2 + 1), request=row, structured_outputs={"regex": "112"})
    assert not step(toy.sampler, range(64)).errors
    assert all(toy.allowed(row) == {b"12"[row % 2]} for row in range(64))
    assert len({toy.sampler._sequences[row].sparse[0].processor.parser.runner for row in range(64)}) == 4


def test_a_mask_that_repeats_is_right_after_a_wrong_token_an_ending_and_a_new_process(toy):
    toy.start(b"1", structured_outputs={"regex": "1+2?"})
    expected, own = toy.allowed("a"), toy.sampler._sequences["a"].sparse[0].processor.parser
    for detour in (*b"12x", toy.eos[0], None):
        if detour is None:
            own.runner.shrink()
        else:
            own.push(detour)
            masks.compute_masks([own], None)
            own.pop(1)
        toy.sampler.commit(["a"], b"1")
        assert toy.allowed("a") == expected == {*b"12", *toy.eos}


def test_masks_are_right_when_a_process_has_sent_more_kinds_than_the_host_keeps(toy):
    classes = [bytes(each) for each in itertools.combinations(b"abcdefghijklmnopqrst", 3)][: matchers.MOST_NUMBERS + 20]
    text = [each[0] for each in classes]
    toy.start(structured_outputs={"regex": "".join(f"[{each.decode()}]" for each in classes)})
    for length in (*range(len(classes)), *range(30)):
        toy.sampler.sync("a", text[:length])
        assert {token for token in toy.allowed("a") if token < 256} == set(classes[length])


@pytest.mark.parametrize("requests", [["a"], ["a", "other"]])
def test_a_requests_own_drafts_are_not_its_neighbours(requests):
    toy = Toy()
    toy.start(b"1", structured_outputs={"regex": "1+"})
    toy.sampler.add("other")
    logits = torch.zeros(len(requests) + 2, toy.sampler.vocabulary.size)
    assert not toy.sampler.step(logits, requests, drafts={"a": [*b"11"]}).errors
    own = toy.sampler._sequences["a"].sparse[0].processor.parser.budget
    assert (own.row_allowance > budget.ALONE_SECONDS) == (requests == ["a"])
