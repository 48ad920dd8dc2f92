import re

from logitsmith.telemetry import Telemetry, read_jsonl
from tests import manual
from tests.telemetry.parts import assert_stats
from tests.telemetry.test_in_engine import logits_of

PAGE = "docs/telemetry.md"


def test_the_manuals_code_runs_and_a_real_models_records_match_float64(valkey, model_name, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(Telemetry.__init__.__kwdefaults__, "deadline", 30)
    code, names = "\n".join(manual.blocks(PAGE)), {}
    exec(re.sub(r"valkey://[\d.:/]+", valkey.url, code), names)
    (trace,) = read_jsonl("tokens.jsonl")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    # The wider bound is for the model, whose logits differ in their last bits between one pass and several.
    assert_stats(trace, logits_of(model, names["result"].prompt_token_ids, trace.token_ids.tolist()), atol=5e-4)


def test_the_manuals_line_is_read(path):
    path.write_text(manual.blocks(PAGE, "json")[0])
    assert read_jsonl(path)[0].log_z.tolist() == [2.4076]
