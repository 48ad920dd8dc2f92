"""A model's recommended settings."""

import json
import shutil

import pytest

from logitsmith import LLM, SamplingParams
from logitsmith.engine.assembly import load_engine
from logitsmith.engine.model.recommended import recommended_settings

QWEN = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
RARER = {"min_p": 0.1, "typical_p": 0.9, "eta_cutoff": 3e-4, "presence_penalty": 1.5, "no_repeat_ngram_size": 3}


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (QWEN | {"do_sample": True, "max_new_tokens": 2048, "max_length": 20, "eos_token_id": [1, 2]}, QWEN),
        (RARER, RARER),
        ({"do_sample": True, "top_k": None}, {}),
        ({"_from_model_config": True, "transformers_version": "4.56.0"}, {}),
        (QWEN | {"do_sample": False}, QWEN | {"temperature": 0}),
    ],
)
def test_only_what_the_file_sets_is_recommended(file, expected, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(file))
    assert recommended_settings(tmp_path) == expected


def test_a_model_without_the_file_recommends_nothing(tmp_path):
    assert recommended_settings(tmp_path) == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"top_p": 2}', "top_p: .*got 2"),
        ('{"temperature": NaN}', "temperature: "),
        ('{"top_k": "many"}', "top_k: .*got 'many'"),
        ('{"do_sample": "no"}', "do_sample: must be true or false, got 'no'"),
        ("[1]", "must hold a JSON object"),
        ('{"top_p": 0.9,}', "line 1 column"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"^generation_config: cannot use the generation_config\.json of .*{cause}"):
        recommended_settings(tmp_path)


def test_the_engine_reads_the_file_only_if_asked(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_p": 2}')
    load_engine(tmp_path)
    with pytest.raises(ValueError, match=r"^generation_config: .*top_p"):
        load_engine(tmp_path, generation_config=True)


def test_recommendations_fill_only_what_a_request_leaves_unset(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.2, "top_k": 5}')
    plain, recommending = LLM(tmp_path), LLM(tmp_path, generation_config=True)

    def tokens(llm, **fields):
        return llm.generate("a", SamplingParams(seed=1, max_tokens=12, **fields))[0].choices[0].token_ids

    assert tokens(recommending) == tokens(plain, temperature=0.2, top_k=5) != tokens(plain)
    assert tokens(recommending, temperature=1) == tokens(plain, top_k=5) != tokens(recommending)
    search = {"method": "smc", "particles": 2}
    assert tokens(recommending, search=search) == tokens(plain, search=search)
