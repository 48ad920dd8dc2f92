"""`Sampler.forced_tokens` gives drafts from a grammar, and changes nothing."""

import pytest
import torch

from logitsmith import ByteTokenizer, Sampler, SamplingParams
from logitsmith.processors.grammar import budget, compiler
from logitsmith.processors.grammar.runner import Runner
from tests.processors.children import PATIENCE
from tests.processors.toy import Toy, sentence_piece

PROPERTIES = {"first_name": {"type": "string", "maxLength": 8}, "age_in_years": {"enum": [7, 42]}}
PERSON = {
    "json": {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}
}
STUCK = "[a-z]{10}(1[a-z]*|2340" + ".*" * 20_000 + ")"  # the mask after the 0 would take minutes


@pytest.fixture(scope="module")
def toy():
    return Toy()


@pytest.fixture(scope="module")
def real(tokenizer):
    return Sampler(len(tokenizer), eos_token_ids=[tokenizer.eos_token_id], tokenizer=tokenizer)


@pytest.fixture
def messages(monkeypatch):
    """The jobs of each message that is sent to a runner."""
    sent, send = [], Runner.send
    monkeypatch.setattr(Runner, "send", lambda runner, jobs: (sent.append(jobs), send(runner, jobs)))
    return sent


def forced(toy):
    return [toy.bytes[token].decode(errors="replace") for token in toy.sampler.forced_tokens(["a"])[0]]


@pytest.mark.parametrize(
    ("language", "output", "expected"),
    [
        ({"choice": ["ok bad"]}, [], ["ok", " bad"]),
        ({"choice": ["ok bad", "no"]}, [], []),
        ({"choice": ["ok bad", "no"]}, ["o"], ["k", " bad"]),
        ({"choice": ["ok", "ok bad"]}, [], ["ok"]),
        ({"choice": ["ok", "ok bad"]}, ["ok"], []),  # it may end here
        ({"choice": ["ok"]}, ["ok", "<eos>"], []),
        ({"choice": ["ok bad"]}, ["ok", "<eos>"], []),
        ({"choice": ["ok bad"]}, ["x"], []),
        ({"regex": "okba[dx]"}, [], ["ok"]),  # "bad" is a token
        ({"regex": "okba[xy]"}, [], ["ok", "ba"]),
        ({"regex": "ok[éè]"}, [], ["ok"]),
        ({"regex": "日ok"}, [b"\xe6"], []),
        ({"regex": "[xy]z{1000000}"}, ["x"], ["z"] * 16),
        ({"regex": "ok<tool>"}, [], ["ok"]),  # the tag's own token is not text
        ({"grammar": 'start: "ok" ("x" | <tool>)'}, [], ["ok"]),
        ({"grammar": 'start: text "ok"\ntext[stop=";"]: /[a-z]*/'}, ["x"], []),
    ],
)
def test_what_is_forced(toy, language, output, expected):
    toy.start(output, structured_outputs=language)
    assert forced(toy) == forced(toy) == expected


def test_a_batch_keeps_its_order_and_bad_ids_raise(toy):
    toy.start(request="plain")
    toy.start(request="failed", structured_outputs={"choice": ["ok"]})
    toy.sampler.commit(["failed"], [-1])
    toy.start(structured_outputs={"choice": ["ok;x"]}, stop_token_ids=toy.ids(";"))
    assert toy.sampler.forced_tokens(iter(["plain", "a", "failed"])) == [[], toy.ids("ok"), []]
    assert toy.sampler.forced_tokens(["plain"]) == [[]] and toy.sampler.forced_tokens([]) == []
    with pytest.raises(ValueError, match="is not in the sampler"):
        toy.sampler.forced_tokens(["nobody"])


def test_it_follows_the_committed_output(toy):
    toy.start(["x"], structured_outputs={"regex": "1(xok|ybad)|xDone"})
    toy.allowed()  # the mask is known before the forced text is wanted
    assert forced(toy) == ["Done"]
    toy.sampler.sync("a", toy.ids("1", "y"))
    assert forced(toy) == ["bad"]
    toy.sampler.restore("copy", toy.sampler.snapshot("a"))
    assert toy.sampler.forced_tokens(["copy"]) == [toy.ids("bad")]
    toy.sampler.rewind("a", 2)
    assert forced(toy) == []


def test_nothing_is_forced_until_thinking_is_over(toy):
    fields = {"structured_outputs": {"choice": ["ok bad"]}, "structured_outputs_after_thinking": True}
    for output, expected in [("", ""), ("<think>hm", ""), ("<think>hm</think>", "ok bad"), ("ok", " bad")]:
        toy.start(toy.sampler.vocabulary.encode(output), **fields)
        assert "".join(forced(toy)) == expected


@pytest.mark.parametrize(
    ("output", "strips", "expected"),
    [([], True, ""), ([], False, "badok"), ([" "], True, "badok"), ([" bad"], True, "ok")],
)
def test_a_prefix_space(output, strips, expected):
    toy = Toy(sentence_piece())
    toy.start(output, structured_outputs={"choice": ["badok"]}, strip_prefix_space=strips)
    assert "".join(forced(toy)) == expected


def test_a_tokenizer_that_cannot_encode_gives_nothing():
    sampler = Sampler(3, eos_token_ids=2, tokenizer=ByteTokenizer([b"a", b"b", b""]))
    sampler.add("a", SamplingParams(structured_outputs={"choice": ["ab"]}))
    assert sampler.forced_tokens(["a"]) == [[]]


def test_the_step_reuses_the_mask(toy, messages):
    toy.start(structured_outputs={"regex": "x[yz]ok"})
    assert forced(toy) == ["x"] and not messages
    toy.sampler.commit(["a"], [toy.ids("x", "y")])
    assert forced(toy) == forced(toy) == ["ok"] and toy.run(1, ["ok"]) == "ok"
    assert len(messages) == 1
    toy.step()
    assert not messages[1][0][-1]  # a step alone does not look ahead


def test_a_limit_that_only_the_look_ahead_passes_fails_nobody(monkeypatch):
    monkeypatch.setattr(compiler, "SMALL_SECONDS", PATIENCE)  # so that all share two runners
    monkeypatch.setattr(compiler, "SMALL_BYTES", 2**30)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    toy, params, choices = Toy(), SamplingParams(structured_outputs={"regex": STUCK}), range(32)
    toy.start(["x"], structured_outputs={"regex": "xok"})
    for choice in choices:
        toy.sampler.add(choice, params, output_ids=[*b"abcdefghij2"])
    assert toy.sampler.forced_tokens([*choices, "a"]) == [[]] * 32 + [toy.ids("ok")]
    assert all(toy.allowed(choice) == {ord("3")} for choice in choices)
    assert toy.sampler._sequences[0].sparse[0].processor.parser.runner.process.starts == 2


def test_a_mask_that_is_too_slow_fails_the_step_that_needs_it_and_no_other(toy):
    toy.start(b"abcdefghij2340", structured_outputs={"regex": STUCK})
    assert forced(toy) == []
    assert "one token took over 0.2 s" in toy.step().errors["a"]
    toy.start(b"abcdefghij2340", structured_outputs={"regex": STUCK})
    assert forced(toy) == []
    toy.sampler.rewind("a", 2)
    assert toy.allows_only("4")


def test_slow_look_aheads_stop_and_cost_the_masks_nothing():
    own = budget.Budget(1000)
    own.begin_step(1, has_neighbours=True)
    for seconds, goes_on in [(0.15, True), (0.15, False), *[(0, False)] * 20]:
        own.charge_look_ahead(seconds)
        assert own.may_look_ahead == goes_on and not own.is_overdrawn


def test_verify_accepts_the_drafts_of_a_model_that_spells_as_its_tokenizer(real, tokenizer):
    wanted = [*tokenizer.encode('{"first_name": "Ada", "age_in_years": 42}'), tokenizer.eos_token_id]
    logits = torch.nn.functional.one_hot(torch.tensor(wanted), len(tokenizer)) * 100.0
    real.add("person", SamplingParams(structured_outputs=PERSON, seed=1))
    output, offered = [], []
    while output != wanted:
        [drafts] = real.forced_tokens(["person"])
        done = real.verify(logits[len(output) :][: len(drafts) + 1], ["person"], {"person": drafts})
        assert done.token_ids[0][:-1] == drafts
        output += done.token_ids[0]
        offered += [tokenizer.decode(drafts)] if drafts else []
    assert offered == ['{"first_name', 'age_in_years":', "2}"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("language", [PERSON, {"regex": r"(The (cat|dog) is [0-9]{2} years old\. ){2}"}])
def test_a_seed_gives_the_same_tokens_with_and_without(real, language, seed):
    logits = torch.randn(140, real.vocabulary.size, generator=torch.Generator().manual_seed(seed))

    def run(asks, offers):
        real.remove("a")
        real.add("a", SamplingParams(structured_outputs=language, seed=seed))
        output = []
        while not set(output) & set(real.vocabulary.eos_token_ids):
            drafts = real.forced_tokens(["a"])[0] if asks else []
            drafts = drafts if offers else []
            done = real.verify(logits[len(output) :][: len(drafts) + 1], ["a"], {"a": drafts})
            assert not done.errors
            output += done.token_ids[0]
        return output

    assert run(False, False) == run(True, False) == run(True, True)
