import json

import pytest

from logitsmith.bench.rows import real_rows
from logitsmith.cli import main

SMALL = ["bench", "--rows", "flat", "--batch", "8", "--vocab-size", "300"]


def run(capsys, *args):
    with pytest.raises(SystemExit) as end:
        main(list(args))
    return end.value.code, *capsys.readouterr()


def test_every_workload_is_timed_beside_the_floor_and_transformers(capsys):
    status, out, _ = run(capsys, *SMALL, "--json")
    seconds = json.loads(out)["seconds"]
    assert (status, len(seconds)) == (0, 8)
    assert seconds["top-p"].keys() == {"floor", "logitsmith", "transformers"}


def test_the_table_names_the_cell_and_the_machine(capsys):
    status, out, _ = run(capsys, *SMALL, "--no-peers", "--backend", "portable")
    assert status == 0 and "flat rows, 8 x 300" in out and "numba" in out and "full, stats" in out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--backend", "x"], "backend must be"),
        (["--batch", "9999999"], "at most"),
        (["--device", "cuda:99"], "cuda:99"),
    ],
)
def test_bad_options_get_one_line(capsys, args, words):
    status, _, err = run(capsys, *SMALL, *args)
    assert status == 1 and words in err and err.count("\n") == 1


def test_real_rows_stay_peaked_when_widened():
    rows = real_rows(16, 60_000)
    assert rows.shape == (16, 60_000) and (rows.argmax(-1) < 49_152).all()
    assert (rows / 0.8).softmax(-1).topk(50).values.sum(-1).median() > 0.95
