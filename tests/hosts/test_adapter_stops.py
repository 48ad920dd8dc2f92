"""`LogitsAdapter` follows the other hosts' rules for stop tokens and for an image's placeholders."""

import torch

from logitsmith import SamplingParams
from logitsmith.hosts.transformers import LogitsAdapter
from tests.hosts.parts import EOS, PROCESSORS, VOCAB, residue


def tokens_left(params, prompt, *outputs):
    """What one adapter allows after each of the outputs in turn."""
    adapter = LogitsAdapter(params, torch.tensor([prompt]), eos_token_ids=[EOS], processors=PROCESSORS)
    rows = [adapter(torch.tensor([prompt + output]), torch.zeros(1, VOCAB))[0] for output in outputs]
    assert not adapter.errors
    return [row.isfinite().nonzero().flatten().tolist() for row in rows]


def test_only_eos_follows_a_stop_token_until_it_is_taken_back():
    params = SamplingParams(allowed_token_ids=[1, 2], stop_token_ids=[2])
    assert tokens_left(params, [2], [], [1], [1, 2], [1, 1]) == [[1, 2], [1, 2], [EOS], [1, 2]]


def test_an_images_placeholders_are_left_out_of_the_prompt():
    (left,) = tokens_left(SamplingParams(processors={"checksum": {}}), [5, VOCAB, VOCAB + 1000, 6], [])
    assert left == list(range(residue([5, 6], []), EOS, 5))


def test_a_stop_token_with_no_eos_to_follow_it_is_warned_of(caplog):
    LogitsAdapter(SamplingParams(stop_token_ids=[2]), torch.tensor([[1]]), eos_token_ids=EOS)
    assert not caplog.text
    LogitsAdapter(SamplingParams(stop_token_ids=[2]), torch.tensor([[1]]))
    assert "stop_token_ids cannot end a row" in caplog.text
