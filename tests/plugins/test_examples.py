import pytest
import torch

from examples import compare_dtypes
from examples.watermark import Watermark
from logitsmith import LLM, InvalidRequest, SamplingParams
from logitsmith.testing import check_processor
from tests.engine.tiny import save_model
from tests.plugins.parts import loaded, using

KEYED = Watermark.configure(key="one")


def test_the_watermark_shows_only_in_marked_text_and_only_with_its_key():
    plain = SamplingParams(seed=1)
    sampler = loaded([KEYED], 1000, marked=using("watermark", base=plain), plain=plain)
    rows = torch.randn(150, 1, 1000, generator=torch.Generator().manual_seed(0))
    steps = [sampler.step(row.expand(2, -1), ["marked", "plain"]).token_ids for row in rows]
    marked, unmarked = torch.stack(steps).T.tolist()
    assert KEYED.z_score(marked) > 8
    assert abs(KEYED.z_score(unmarked)) < 3 and abs(Watermark.configure(key="two").z_score(marked)) < 3


def test_a_request_cannot_change_the_key():
    with pytest.raises(InvalidRequest, match=r"processors\.watermark\.key"):
        loaded([KEYED], a=SamplingParams(processors={"watermark": {"key": "mine"}}))


def test_the_watermark_passes_the_kit():
    assert check_processor(KEYED.configure(always=True), schedules=2).changed


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder)
    return folder, LLM(folder, dtype="float32")


def findings(reference, candidate):
    pairs = compare_dtypes.compare(reference, candidate, ["hi", "one", "two", "three"], max_tokens=32)
    return pairs, "\n".join(line for pair in pairs for line in compare_dtypes.findings(*pair, str))


def test_bfloat16_is_kept_on_the_tokens_of_float32(reference):
    folder, llm = reference
    pairs, text = findings(llm, LLM(folder, dtype="bfloat16"))
    assert all(expected.token_ids == actual.token_ids for expected, actual in pairs)
    assert "left the reference" not in text and "probability is 0.0000" not in text


def test_another_model_needs_injections_and_then_leaves(reference, tmp_path):
    save_model(tmp_path, num_hidden_layers=1)
    _, text = findings(reference[1], LLM(tmp_path))
    assert "injected" in text and "left the reference" in text
