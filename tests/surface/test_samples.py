"""What an earlier release stored is still read. A sample is never edited: a new version of a format adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from valkey import Valkey

from logitsmith import SamplingParams
from logitsmith.cli import _request_file, generate, main
from logitsmith.telemetry import JsonLinesSink, read_jsonl, read_valkey
from tests.engine.tiny import save_model

SAMPLES = Path(__file__).with_name("samples")
# What the sampler saw, at temperature 2, when the telemetry samples were written: by choice, the rows that were kept.
LOGITS = np.array([[[2.0, 1, 0], [0, 1, 0]], [[0, 0, 1], [0, 1, 0]]])
COMMAND = ["generate", "model", "--input", "requests.jsonl", "--output", "results.jsonl", "--max-tokens", "3"]
COMMAND += ["--stop", "END", "--params", '{"min_p": 0.05}']


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))


def assert_measures(trace, logits):
    assert trace.log_z == pytest.approx(logsumexp(logits, 1), abs=1e-4)
    assert trace.log_z_temperature == pytest.approx(logsumexp(logits / 2, 1), abs=1e-4)
    assert trace.entropy == pytest.approx(entropy(softmax(logits, 1), axis=1), abs=1e-4)


def summary(capsys):
    with pytest.raises(SystemExit) as ended:
        main(COMMAND)
    assert ended.value.code == 0
    return capsys.readouterr().err.splitlines()[-1]


def test_telemetry_version_1_is_read_and_can_be_appended_to(samples):
    JsonLinesSink("telemetry-v1.jsonl").close()
    traces = read_jsonl("telemetry-v1.jsonl")
    assert [(t.req_id, t.choice, t.start, t.token_ids.tolist()) for t in traces] == [
        ("q1", 0, 0, [0, 1]),
        ("q1", 1, 1, [2, 2]),
    ]
    np.testing.assert_equal([trace.logit for trace in traces], [[2, 1], [1, np.nan]])
    for trace, logits in zip(traces, LOGITS, strict=True):
        assert_measures(trace, logits)


def test_the_normaliser_log_is_read(valkey):
    with Valkey.from_url(valkey.url) as client:
        for key, items in json.loads((SAMPLES / "normaliser-log.json").read_text()).items():
            client.rpush(key, *items)
    for choice, logits in enumerate(LOGITS):
        assert_measures(read_valkey(valkey.url, "q1", choice=choice), logits)


def test_a_file_of_requests_still_runs(samples, capsys):
    save_model(Path("model"))
    Path("results.jsonl").unlink()
    assert summary(capsys) == "5 of 5 requests done"


def test_a_rerun_recognises_its_results(samples, capsys):
    assert summary(capsys) == "5 of 5 requests done (5 in an earlier run)"
    assert Path("results.jsonl").read_bytes() == (SAMPLES / "results.jsonl").read_bytes()


def test_a_rerun_recognises_them_after_a_release_has_added_a_parameter(samples, capsys, monkeypatch):
    class Later(SamplingParams):
        top_z: float = 0.5

    for module in (generate, _request_file):
        monkeypatch.setattr(module, "SamplingParams", Later)
    assert summary(capsys) == "5 of 5 requests done (5 in an earlier run)"


@pytest.mark.parametrize(
    "files",
    [
        ["--input", "batch-requests.jsonl", "--output", "batch-results.jsonl"],
        ["--input", "table.csv", "--output", "table-results.jsonl", "--keep", "answer"],
    ],
)
def test_a_rerun_recognises_the_results_of_a_batch_and_of_a_table(samples, capsys, files):
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "model", "--max-tokens", "3", *files])
    assert capsys.readouterr().err.splitlines()[-1] == "2 of 2 requests done (2 in an earlier run)"
