"""vLLM's own V1 classes, and others on its base class, in a `Sampler`. The manual's table is made from these runs."""

import ast
import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm
from vllm.v1.sample import logits_processor as v1

from logitsmith import LLM, InvalidRequest, SamplingParams
from logitsmith.batch import RowTracker, alias_vllm
from logitsmith.batch.vllm_types import V1_MODULE
from logitsmith.testing import check_processor
from tests import manual
from tests.plugins.aliasing import SPECIMENS, aliased
from tests.plugins.parts import FALLING, GREEDY, asking, drawn_from, loaded, softmax, tokens
from tests_hosts.vllm import old_plug_ins, releases

ELSEWHERE = {"NGramPerReqLogitsProcessor": "vllm.model_executor.models.deepseek_ocr"}
RUNS = {}


def row(name, text):
    """The table says `text` of the class, and the test shows it."""

    def register(test):
        RUNS[name] = text, test
        return test

    return register


def on_raw_logits(processor):
    """A subclass that also keeps what the class makes of logits that the sampler has not touched."""

    class Probe(processor):
        def apply(self, logits):
            Probe.result = super().apply(torch.tensor([FALLING] * len(logits))).tolist()
            return super().apply(logits)

    return Probe


@row("LogitsProcessor", "A subclass runs, and gets vLLM's own parameters and updates")
def base_class(base):
    class CountUp(old_plug_ins.CountUp):
        def __init__(self, *args):
            self.size, self.rows = 5, {}

    sampler = loaded([CountUp], b=GREEDY)
    sampler.add("a", asking(count_by=1), prompt_ids=[0])
    assert issubclass(CountUp, base) and [tokens(sampler, each) for each in ("ab", "ba", "a")] == [[1, 0], [0, 2], [3]]
    with pytest.raises(InvalidRequest, match="count_by must be an integer"):
        sampler.add("c", asking(count_by="one"))


@row("AdapterLogitsProcessor", "A subclass runs, and passes the conformance kit")
def adapter(base):
    sampler = loaded([old_plug_ins.OnlyEven], a=asking(only_even=True), b=GREEDY)
    assert issubclass(old_plug_ins.OnlyEven, base) and tokens(sampler, "ab", [0.0, 3.0, 2.0, 1.0]) == [2, 1]
    assert check_processor(old_plug_ins.OnlyEven, {"only_even": True}, schedules=2).changed


@row("MinPLogitsProcessor", "Runs. It drops what the sampler's own `min_p` has dropped, so nothing changes")
def min_p(processor):
    probe, requests = on_raw_logits(processor), {"a": SamplingParams(min_p=0.3), "b": SamplingParams()}
    sampler = loaded([probe], **requests)
    tokens(sampler, "ba")
    assert probe.result == [FALLING, [3, 2, -torch.inf, -torch.inf]]
    assert drawn_from(sampler, "a") == pytest.approx(drawn_from(loaded([], **requests), "a"))


@row("MinTokensLogitsProcessor", "Runs. It masks what the sampler's own `min_tokens` has masked, so nothing changes")
def min_tokens(processor):
    probe = on_raw_logits(processor)
    sampler = loaded([probe], eos=[0], a=GREEDY.replace(min_tokens=2, stop_token_ids=[1]), b=GREEDY)
    assert tokens(sampler, "ab") == [2, 0] and probe.result == [[-torch.inf, -torch.inf, 1, 0], FALLING]
    assert [tokens(sampler, "ba") for _ in range(2)] == [[0, 2], [0, 0]]


@row("LogitBiasLogitsProcessor", "Runs. The sampler adds `logit_bias` too, so the bias counts twice")
def logit_bias(processor):
    sampler = loaded([processor], a=SamplingParams(logit_bias={3: 1}))
    assert drawn_from(sampler, "a") == pytest.approx(softmax([3, 2, 1, 2]))


@row(
    "NGramPerReqLogitsProcessor", "DeepSeek-OCR's. Bans repeats of `ngram_size` tokens, and passes the conformance kit"
)
def n_grams(processor):
    sampler = loaded([f"{processor.__module__}:{processor.__name__}"], a=asking(ngram_size=2), b=GREEDY)
    assert [tokens(sampler, "ab") for _ in range(7)] == [[token, 0] for token in (0, 0, 1, 0, 2, 0, 3)]
    assert check_processor(processor, {"ngram_size": 2}, favour=[[1, 2]], schedules=2).changed


@row("BatchUpdate", "What a subclass is sent")
def batch_update(update_type):
    assert {type(update) for update in updates_of_a_swap()} == {update_type}


@row("MoveDirectionality", "What a subclass finds in `moved`")
def directionality(directions):
    assert updates_of_a_swap()[1].moved == [(0, 1, directions.SWAP)]


def updates_of_a_swap():
    updates = []
    sampler = loaded([type("Listener", (old_plug_ins.OnlyEven,), {"update_state": updates.append})], a=GREEDY, b=GREEDY)
    tokens(sampler, "ab"), tokens(sampler, "ba")
    return updates


@row("BatchUpdateBuilder", "No processor, so it is refused. `RowTracker` follows its updates")
def builder(builder_type):
    tracker = RowTracker(lambda params, *_: params.seed)
    tracker.update(builder_type(added=[(0, vllm.SamplingParams(seed=7), [], [])]).get_and_reset(1))
    assert tracker.rows == {0: 7}
    no_processor(builder_type)


@row("LogitsProcessors", "No processor, so it is refused. Give the classes in a list")
def no_processor(container):
    with pytest.raises(ValueError, match="is not a subclass of Processor or BatchProcessor"):
        loaded([container])


@pytest.mark.parametrize("name", RUNS)
def test_it_does_what_the_table_says(name, monkeypatch):
    # DeepSeek-OCR's module imports its image preprocessing, which needs torchvision.
    monkeypatch.setitem(sys.modules, "vllm.transformers_utils.processors.deepseek_ocr", mock.MagicMock())
    RUNS[name][1](getattr(importlib.import_module(ELSEWHERE.get(name, V1_MODULE)), name))


def classes_in_the_source():
    """Those of the V1 package, and any elsewhere that derive from one of them."""
    root, package = Path(vllm.__file__).parent, Path(v1.__file__).parent
    trees = {path: ast.parse(data) for path in root.rglob("*.py") if b"LogitsProcessor" in (data := path.read_bytes())}
    homes, found = {V1_MODULE, f"{V1_MODULE}.interface", f"{V1_MODULE}.builtin", *ELSEWHERE.values()}, set()
    for path, tree in trees.items():
        nodes = list(ast.walk(tree))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module in homes]
        names = {each.asname or each.name for node in imports for each in node.names if each.name in RUNS}
        for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
            if path.parent == package or names.intersection(map(ast.unparse, node.bases)):
                found.add(node.name)
    return found


def test_the_manual_has_this_table_of_every_class():
    assert vllm.__version__.startswith("0.32") and classes_in_the_source() == set(RUNS)
    with aliased():
        supplied = vars(importlib.import_module(V1_MODULE))
    lines = [f"| `{name}` | {text} | {'Yes' if name in supplied else 'No'} |" for name, (text, _) in RUNS.items()]
    table = "\n".join(["| Class | In a sampler, with vLLM installed | In the alias |", "|---|---|---|", *lines])
    assert f"\n\n{table}\n\n" in manual.page("docs/vllm-classes.md"), f"the page should have:\n{table}"


def test_the_alias_leaves_vllm_as_it_is_and_its_loaders_find_the_tokenizer(tiny):
    before = v1.LogitsProcessor
    alias_vllm()
    assert importlib.import_module("vllm") is vllm and importlib.import_module(V1_MODULE).LogitsProcessor is before
    golden = releases.UNPACKED / "spyre" / "vllm_spyre" / "v1" / "sample" / "golden_token_injector.py"
    llm = LLM(tiny, processors=[f"{SPECIMENS}:Say", f"{SPECIMENS}:CountUp", f"{golden}:GoldenTokenInjector"])
    # vLLM's constructor would refuse a `top_p` of 0.
    said, counted = llm.generate([[5], [6]], [asking(say="tea"), asking(count_by=2).replace(max_tokens=3, top_p=0)])
    assert (said.choices[0].text, counted.choices[0].token_ids) == ("tea", [8, 10, 12])


def test_a_class_for_v2_is_refused():
    with pytest.raises(ValueError, match="written for vLLM's V2 interface"):
        loaded(["vllm.v1.worker.gpu.sample.penalties:PenaltiesState"])
