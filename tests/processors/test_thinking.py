import pytest
import torch
import transformers

from logitsmith import InvalidRequest, Sampler, SamplingParams
from tests.processors.toy import Toy, byte_level, sentence_piece

X, OPEN, CLOSE, TOOL, WRAP, EOS = range(6)
THINK, UNTHINK = ["<", "think", ">"], ["</", "think", ">"]


def continuation(count, output=(), prompt=(), **fields):
    """What follows when the model only ever wants X. There is no tokenizer."""
    sampler = Sampler(8, eos_token_ids=[EOS])
    params = SamplingParams(**{"thinking_start": [OPEN], "thinking_end": [[CLOSE]], "temperature": 0} | fields)
    sampler.add("a", params, prompt_ids=prompt, output_ids=output)
    return [sampler.step(torch.eye(8)[:1], ["a"]).token_ids.item() for _ in range(count)]


@pytest.fixture(scope="module")
def toy():
    return Toy()


@pytest.mark.parametrize(
    ("budget", "prompt", "output", "expected"),
    [
        (2, [], [OPEN], [X, X, CLOSE, X]),
        (0, [], [OPEN], [CLOSE, X]),
        (0, [], [], [X, X]),
        (2, [], [OPEN, X, X, CLOSE, OPEN], [CLOSE, X]),
        (3, [], [OPEN, X, CLOSE, X, X, X, OPEN], [X, X, CLOSE]),
        (2, [X, OPEN], [], [X, X, CLOSE]),
        (2, [X, OPEN, X], [], [X, CLOSE]),
        (2, [OPEN, X, X, X], [], [CLOSE]),
        (2, [OPEN, X, X, CLOSE, OPEN], [], [X, X, CLOSE]),  # an earlier answer's thinking is not this one's
        (0, [OPEN, X, CLOSE], [], [X]),
        (0, [OPEN, X, EOS, X], [], [X]),  # nor is a marker that an earlier turn merely mentions
    ],
)
def test_the_budget_covers_all_blocks(budget, prompt, output, expected):
    assert continuation(len(expected), output, prompt, thinking_token_budget=budget) == expected


def test_any_end_marker_ends_a_block_and_the_first_is_forced():
    fields = {"thinking_token_budget": 2, "thinking_end": [[CLOSE], [TOOL]]}
    assert continuation(4, [OPEN, X, TOOL], **fields) == [X] * 4
    assert continuation(2, [OPEN, X], **fields) == [X, CLOSE]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([OPEN], [X] * 5),
        ([OPEN, OPEN], [X, X, X, WRAP, WRAP, CLOSE, TOOL, X]),
        ([OPEN, OPEN, X, X, CLOSE], [TOOL, X]),  # the model's own end is finished, not started again
        ([OPEN, OPEN, X, CLOSE, TOOL, OPEN, OPEN], [X, X, WRAP]),  # markers are not thought
        ([OPEN, OPEN, X, X, X, WRAP], [WRAP, CLOSE, TOOL, X]),  # resumed inside the phrase
    ],
)
def test_markers_and_a_closing_phrase_of_several_tokens(output, expected):
    markers = {"thinking_start": [OPEN, OPEN], "thinking_end": [[CLOSE, TOOL]], "thinking_closing_phrase": [WRAP, WRAP]}
    assert continuation(len(expected), output, thinking_token_budget=3, **markers) == expected


def test_a_masked_token_is_never_forced():
    fields = {"thinking_token_budget": 0, "thinking_closing_phrase": [WRAP, TOOL]}
    assert continuation(3, [OPEN], bad_words_ids=[[TOOL]], **fields) == [WRAP, CLOSE, X]
    assert continuation(4, [OPEN], bad_words_ids=[[CLOSE]], **fields) == [WRAP, TOOL, X, X]
    assert continuation(3, [OPEN], thinking_token_budget=0, stop_token_ids=[CLOSE], min_tokens=3) == [X, X, CLOSE]


@pytest.mark.parametrize("block", [["a", ".</", "think", ">\n"], list("</think>"), UNTHINK])
def test_text_markers_are_found_however_they_are_split(toy, block):
    toy.start([*"<think>", *block], thinking_token_budget=9, temperature=0)
    assert toy.run(12, likes="x") == "x" * 12


def test_one_token_may_end_the_start_marker_and_begin_the_end_marker(toy):
    toy.start(["<", "think", "></", "think", ">"], thinking_token_budget=2)
    assert toy.run(4, likes="x") == "xxxx"


def test_a_block_that_the_chat_template_opens(toy):
    toy.start(prompt="Use <think>.<eot>Well?<eot><think>\n", thinking_token_budget=2, thinking_closing_phrase="Done.")
    assert toy.run(8, likes="x") == "xxDone.</think>x"


def test_sentence_piece_markers():
    toy = Toy(sentence_piece())
    toy.start(prompt="a<think>", thinking_token_budget=1)
    assert toy.run(5, likes="a") == "a</think>a"


def test_rewinding_into_the_closing_phrase(toy):
    toy.start(THINK, thinking_token_budget=1, thinking_closing_phrase="Done.")
    assert toy.run(7, likes="x") == "xDone.</think>x"
    toy.sampler.rewind("a", 5)
    assert toy.run(5, likes="y") == ".</think>y"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"thinking_start": None}, "thinking_start: must be token ids, since the sampler has no tokenizer"),
        ({"thinking_start": [8]}, "thinking_start: must be token ids from 0 to 7"),
        ({"thinking_end": [[1], [9]]}, "thinking_end: must be token ids from 0 to 7"),
        ({"thinking_closing_phrase": [8]}, "thinking_closing_phrase: must be token ids from 0 to 7"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        continuation(1, thinking_token_budget=1, **fields)


class TestWithAGrammar:
    @staticmethod
    def start(toy, output=(), prompt=(), **fields):
        language = {"structured_outputs": {"choice": ["ok"]}, "structured_outputs_after_thinking": True}
        toy.start(output, prompt, **language | fields)

    def test_thinking_is_free_but_cannot_end_the_output(self, toy):
        self.start(toy, ["x"], prompt=THINK, stop_token_ids=toy.ids("."))
        assert toy.known - toy.allowed() == set(toy.ids("<eos>", "<eot>", "."))

    def test_the_grammar_starts_when_thinking_ends(self, toy):
        self.start(toy, ["x", ".</", "think", ">"], prompt=THINK)
        assert toy.allows_only("o", "ok")
        self.start(toy, ["x", "<tool>"], prompt=THINK, thinking_end=["</think>", "<tool>"])
        assert toy.allows_only("o", "ok")

    def test_no_token_carries_text_past_the_end_marker(self, toy):
        self.start(toy, ["</", "think"], prompt=THINK)
        assert toy.known - toy.allowed() == set(toy.ids("<eos>", "<eot>", ">\n", ">{", "></"))

    @pytest.mark.parametrize("output", [[], ["a"], ["a", "b"], ["a", "b", "a"], ["o"]])
    def test_overlapping_end_markers_against_brute_force(self, toy, output):
        ends = ["abad", "bab", "Do", "oba"]
        self.start(toy, output, prompt=THINK, thinking_end=ends)
        past = {token for token in toy.known if any(end in toy.text(toy.ids(*output, token))[:-1] for end in ends)}
        assert past and toy.known - toy.allowed() == past | set(toy.eos)

    @pytest.mark.parametrize("prompt", [[], THINK + UNTHINK])
    def test_the_model_opens_a_block_or_answers_at_once(self, toy, prompt):
        self.start(toy, prompt=prompt)
        assert toy.allows_only("<", "o", "ok")
        self.start(toy, ["<"], prompt)
        assert toy.allows_only("think")
        self.start(toy, [*THINK, "x", *UNTHINK], prompt)
        assert toy.allows_only("o", "ok")
        self.start(toy, ["o"], prompt)
        assert toy.allows_only("k")

    def test_half_a_start_marker_cannot_precede_the_answer(self, toy):
        with pytest.raises(InvalidRequest, match="breaks off the marker"):
            self.start(toy, ["<", "ok"])

    def test_the_budget_closes_the_block_and_the_answer_follows(self, toy):
        self.start(toy, thinking_token_budget=2, thinking_closing_phrase="Done.")
        assert toy.run(20, likes=["x", "<", "ok", "<eos>"]) == "<think>xxDone.</think>ok<eos>"
        toy.sampler.rewind("a", 4)
        assert toy.run(20, likes=["o", "k", "<eos>"]) == "think>ok<eos>"
        toy.sampler.rewind("a", 13)
        assert toy.allows_only("<", "o", "ok")

    def test_the_closing_phrase_is_not_pushed_into_a_json_string(self, toy):
        fields = {"thinking_token_budget": 1, "thinking_closing_phrase": "Done."}
        toy.start(prompt=THINK, structured_outputs={"json": {"type": "string"}}, **fields)
        assert toy.run(5, likes=["x", '"']) == '"xxxx'

    def test_a_grammar_with_its_own_block_overrules_the_phrase(self, toy):
        fields = {"thinking_token_budget": 2, "thinking_closing_phrase": "Done."}
        toy.start(structured_outputs={"regex": "<think>x*</think>ok"}, **fields)
        assert toy.run(20, likes=["x", "think", "<", ">", "ok", "<eos>"]) == "<think>xx</think>ok<eos>"


def _with_template(template):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<user>", "<bot>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


PLAIN_TURNS = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
TAGGED_TURNS = "{% for m in messages %}<user>{{ m.content }}{% endfor %}{{ '<bot><think>' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "prompt", "is_open"),
    [
        (None, "What is <think>?<pad>bot:", False),  # a special token that is no EOS ends the user's turn
        (None, "What is <think>?<pad>bot:<think>", True),
        (None, "Is it so? <think>", True),
        (PLAIN_TURNS, "[INST] What is <think>? [/INST]", False),
        (PLAIN_TURNS, "[INST] What is </think>? [/INST] <think>a<pad>b", True),
        (PLAIN_TURNS, "[INST] Look it up. [/INST] <tool> <think> is a tag.<pad>", False),
        (PLAIN_TURNS, "Is it so? <think>", True),
        (TAGGED_TURNS, "<user>What is <think>?<bot>", False),
        (TAGGED_TURNS, "<user>What is <think>?<bot><think>", True),
    ],
)
@pytest.mark.parametrize("as_ids", [False, True])
def test_only_a_marker_in_the_assistants_turn_opens_a_block(template, prompt, is_open, as_ids):
    tokenizer = _with_template(template)
    sampler = Sampler(len(tokenizer), eos_token_ids=tokenizer.encode("<eos>"), tokenizer=tokenizer)
    start, end = map(tokenizer.encode, ("<think>", "</think>"))
    markers = {"thinking_start": start, "thinking_end": [end]} if as_ids else {}
    language = {"structured_outputs": {"choice": ["ok"]}, "structured_outputs_after_thinking": True}
    for row, fields in enumerate([{"thinking_token_budget": 0}, language]):
        sampler.add(row, SamplingParams(**fields, **markers), prompt_ids=tokenizer.encode(prompt))
    budget, grammar = sampler.probabilities(torch.zeros(2, len(tokenizer)), [0, 1])
    assert (budget[end[0]] == 1, grammar[ord("x")] > 0) == (is_open, is_open)
