"""A Mistral folder with `tekken.json`, which vLLM reads with a wrapper of its own."""

import pytest

from logitsmith import Vocabulary
from logitsmith.contracts.chat import reply_header
from tests import tokenizer_kinds as kinds
from tests_hosts.vllm import engines

BYTES = 1000  # the id of byte 0


@pytest.fixture(scope="module", params=[engines.PROCESSORS, engines.WORKER], ids=["Processors", "Worker"])
def engine(request, tmp_path_factory):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "sliding_window": None}
    folder = kinds.save_model_with("tekken", tmp_path_factory.mktemp("tekken"), **sizes)
    with engines.running(str(folder), request.param, {}, tokenizer_mode="mistral") as engine:
        yield engine


def test_every_id_has_its_bytes(engine):
    expected = list(kinds.tekken_bytes(kinds.tekken_file()).values())
    vocabulary = Vocabulary(BYTES + len(expected), tokenizer=engine.llm.get_tokenizer())
    assert type(vocabulary.tokenizer).__name__ == "MistralTokenizer"
    assert (vocabulary.token_bytes[BYTES:], reply_header(vocabulary)) == (expected, b"[/INST]")


def test_a_banned_phrase_is_matched_on_tekkens_bytes(engine):
    lead, last = (BYTES + byte for byte in "é".encode())
    common = {"temperature": 0, "logit_bias": {lead: 100, last: 50}}
    banned = {"extra_args": {"logitsmith": {"banned_phrases": ["é"], "no_repeat_ngram_size": 1}}}
    free = {"extra_args": {"logitsmith": {"no_repeat_ngram_size": 1}}}
    without, with_ban = engine.tokens([[1], [1]], common | free, common | banned)
    assert without[:2] == [lead, last]
    assert with_ban[0] == lead and with_ban[1] != last


def test_dry_keeps_its_breakers_and_half_a_character_can_be_drawn(engine):
    colon, half = BYTES + ord(":"), BYTES + 0xF0
    common = {"temperature": 0, "extra_args": {"logitsmith": {"dry_multiplier": 1000}}}
    colons, halves = engine.tokens([[1], [1]], *(common | {"logit_bias": {token: 100}} for token in (colon, half)))
    assert colons == [colon] * 10
    assert halves[:3] == [half] * 3 and halves[3] != half
