import json
import math
import subprocess
import sys

import pytest

from logitsmith.telemetry import JsonLinesSink, read_jsonl
from tests.telemetry.parts import advance, assert_stats, logged


def run(sampler, length):
    sampler.add("a", logged("é"))
    advance(sampler, ["a"], range(length))
    return sampler.finish("a")


@pytest.fixture
def lines(sampler, path):
    assert run(sampler, 3) == 0
    return path.read_text().splitlines()


def test_a_line_carries_its_version_and_position(lines):
    records = [json.loads(line) for line in lines]
    names = "version req_id choice run position token_id logit entropy log_z log_z_temperature"
    assert all(" ".join(record) == names for record in records)
    assert [(record["version"], record["position"]) for record in records] == [(1, 0), (1, 1), (1, 2)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_a_file_reads_the_same_however_it_is_saved(lines, path, encoding, ending):
    resaved = [json.dumps(json.loads(line), ensure_ascii=False, sort_keys=True) for line in lines]
    path.write_bytes(ending.join(resaved).encode(encoding))
    (trace,) = read_jsonl(path)
    assert trace.req_id == "é"
    assert_stats(trace, range(3))


@pytest.mark.parametrize("unknown", [None, math.nan])
def test_a_value_that_is_not_known_reads_as_nan(lines, path, unknown):
    path.write_text(json.dumps(json.loads(lines[0]) | {"logit": unknown, "token_id": unknown, "choice": 0.0}))
    (trace,) = read_jsonl(path)
    assert math.isnan(trace.logit[0])
    assert trace.token_ids.tolist() == [-1]


@pytest.mark.parametrize("kept", [3, 70])
def test_a_later_run_is_appended_after_a_line_that_a_crash_cut_short(lines, path, make_sampler, caplog, kept):
    path.write_text("\n".join([*lines[:2], lines[2][:kept]]))
    assert run(make_sampler(JsonLinesSink(path)), 4) == 0
    assert [len(trace) for trace in read_jsonl(path)] == [2, 4]
    assert "line 3 was cut short" in caplog.text


@pytest.mark.parametrize("ending", ["\n", ""], ids=["a later process", "one that had the file open"])
def test_a_line_may_be_cut_short_anywhere(lines, path, ending):
    whole = json.dumps(json.loads(lines[0]) | {"req_id": '}\\"{"version": {'})
    path.write_text("".join(whole[:kept] + ending + lines[0] + "\n" for kept in range(len(whole))))
    assert [(trace.req_id, len(trace)) for trace in read_jsonl(path)] == [("é", 1)]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version": 1', '"version": 2', "has version 2, but this logitsmith reads version 1"),
        ('"version": 1, ', "", "is not a telemetry record"),
        ('"position": 1', '"position": 2', "has position 2, but the line for position 1"),
        ('"position": 1', '"position": "1"', "has a bad position"),
        ('"position": 1', '"position": -1', "has a bad position"),
        ('"entropy"', '"Entropy"', "has no entropy"),
        ('"choice"', "choice", "is not valid JSON"),
        ('"req_id": "', '"req_id": "\udce9', "is not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named(lines, path, old, new, problem):
    path.write_text("\n".join([lines[0], lines[1].replace(old, new), lines[2]]), errors="surrogateescape")
    with pytest.raises(ValueError, match=f"line 2 {problem}"):
        read_jsonl(path)


@pytest.mark.parametrize("text", ['{"prompt": "hi"}\n', "{\n}\n", "notes"])
def test_another_kind_of_file_is_not_appended_to(path, text):
    path.write_text(text)
    with pytest.raises(ValueError, match="holds something other than telemetry"):
        JsonLinesSink(path)
    assert path.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_telemetry_in_another_encoding_is_not_appended_to(lines, path, encoding):
    path.write_bytes("\n".join(lines).encode(encoding))
    with pytest.raises(ValueError, match="other than telemetry in UTF-8"):
        JsonLinesSink(path)


def test_a_version_inside_a_line_does_not_start_a_record(lines, path):
    path.write_text(json.dumps(json.loads(lines[0]) | {"added": {"version": 2}}))
    assert [len(trace) for trace in read_jsonl(path)] == [1]
    for padding in (0, 2**17):
        path.write_text(json.dumps({"version": 3, "parts": [{"version": "1"}, {"version": 1}], "x": " " * padding}))
        with pytest.raises(ValueError, match="holds something other than telemetry"):
            JsonLinesSink(path)


@pytest.mark.parametrize("kept", [5, 12, 70])
def test_a_file_whose_first_line_was_cut_short_is_appended_to(lines, path, make_sampler, kept):
    path.write_text(lines[0][:kept])
    assert run(make_sampler(JsonLinesSink(path)), 2) == 0
    assert [len(trace) for trace in read_jsonl(path)] == [2]


def test_a_write_that_fails_part_way_is_made_again(make_sampler, path):
    class FillsUp:
        def __init__(self, file):
            self.file, self.close, self.failures = file, file.close, [OSError("No space left on device"), None]

        def write(self, data):
            if not self.failures:
                return self.file.write(data)
            if error := self.failures.pop():
                raise error
            return self.file.write(data[: len(data) // 2])

    sink = JsonLinesSink(path)
    sink._file = FillsUp(sink._file)
    assert run(make_sampler(sink), 3) == 0
    assert_stats(read_jsonl(path)[0], range(3))


def test_reading_loads_neither_torch_nor_valkey(lines, path):
    code = "import sys, logitsmith.telemetry as t; assert len(t.read_jsonl(sys.argv[1])[0]) == 3; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert {"torch", "valkey"}.isdisjoint(loaded.split())


@pytest.mark.parametrize("data", ['{"version": 1}'.encode("utf-16")[:-1], b"\xff\xfe\0\0\xff\xff\xff\xff"])
def test_a_damaged_file_is_named(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"telemetry\.jsonl: starts as utf-\d\d but is damaged"):
        read_jsonl(path)
