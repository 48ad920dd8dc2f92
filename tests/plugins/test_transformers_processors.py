"""`from_transformers`, on transformers' own classes and on classes written like them."""

import subprocess
import sys

import pytest
import torch
import transformers

from logitsmith import ByteTokenizer, InvalidRequest, Sampler
from logitsmith.batch import from_transformers
from tests import manual
from tests.plugins import transformers_table as table
from tests.plugins.native import Native
from tests.plugins.parts import GREEDY, loaded, step, tokens, using

SynthID = transformers.SynthIDTextWatermarkLogitsProcessor


def test_the_manuals_table_is_what_each_installed_class_does():
    """To bring the page up to date, run `python -m tests.plugins.transformers_table`."""
    version, rows = table.on_the_page()
    classes = table.installed()
    if version == transformers.__version__:
        assert {name: table.row_for(cls) for name, cls in classes.items()} == rows
        return
    for name in classes.keys() & rows.keys():  # another version has other classes, and other optional arguments
        assert table.row_for(classes[name]).split("|")[2] == rows[name].split("|")[2]


def test_the_pages_code_runs():
    manual.run(table.PAGE)


def test_the_import_loads_neither_transformers_nor_torch():
    code = "import sys, logitsmith.batch; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_instance_is_copied_at_registration_and_for_each_sequence():
    instance = table.built_directly(SynthID, [])
    processor = from_transformers(instance, name="it")
    assert instance.state is None
    instance(torch.tensor([[1]]), torch.zeros(1, table.SIZE))
    assert table.compare(SynthID, processor, {})
    assert instance.state.num_calls == 1


def test_a_subclass_of_synth_id_is_replayed_too():
    subclass = type(SynthID.__name__, (SynthID,), {})
    assert table.compare(subclass, from_transformers(subclass, name="it"), table.SYNTH_ID)


def test_a_list_of_processors_runs_as_one():
    both = [transformers.SuppressTokensLogitsProcessor([0]), transformers.NoRepeatNGramLogitsProcessor(1)]
    sampler = loaded([from_transformers(transformers.LogitsProcessorList(both), name="it")], a=using("it"))
    assert [tokens(sampler, "a") for _ in range(3)] == [[1], [2], [3]]


def test_a_list_runs_where_its_members_would():
    top_k, cooler = transformers.TopKLogitsWarper(2), transformers.TemperatureLogitsWarper(0.5)
    listed = transformers.LogitsProcessorList
    assert [from_transformers(listed([each]), name="it").after_truncation for each in (top_k, cooler)] == [True, False]
    with pytest.raises(TypeError, match="split it, or give after_truncation"):
        from_transformers(listed([cooler, top_k]), name="it")
    assert not from_transformers(listed([cooler, top_k]), name="it", after_truncation=False).after_truncation


def test_a_greedy_request_gets_the_watermark_and_no_warper_as_in_generate():
    mark, row = transformers.WatermarkLogitsProcessor(64, "cpu", bias=50.0), -torch.arange(64.0) / 8
    processors = [from_transformers(transformers.TopKLogitsWarper(1), name="k"), from_transformers(mark, name="mark")]
    first, second = mark(torch.tensor([[5]]), row[None])[0].topk(2).indices.tolist()
    sampler = Sampler(64, processors=processors)
    requests = {"a": using("k", "mark", top_k=1), "b": using("mark", bad_words_ids=[[first]]), "c": using("k")}
    for name, params in requests.items():
        sampler.add(name, params, prompt_ids=[5])
    assert sampler.probabilities(row[None], ["a"])[0, first] == 1
    assert first != 0 and tokens(sampler, "abc", row.tolist()) == [first, second, 0]


class Spy:
    """Needs no base class, as those of logits-processor-zoo have none."""

    def __init__(self, tokenizer, vocab_size, eos_token_id: int, prompt_length, device, batch_size, key, word: str):
        self.said = tokenizer.encode(word)[0], vocab_size, eos_token_id, prompt_length, str(device), batch_size, key

    def __call__(self, input_ids, scores):
        raise ValueError(f"{self.said} {input_ids.tolist()} {input_ids.dtype} {tuple(scores.shape)}")


def test_the_sampler_supplies_what_it_knows_and_a_request_may_set_none_of_it():
    tokenizer = ByteTokenizer([b"a", b"b", b"c", b"d"], encode=lambda text: [1])
    sampler = Sampler(
        4, eos_token_ids=[3, 2], tokenizer=tokenizer, processors=[from_transformers(Spy, name="it", key=7)]
    )
    for name in ("tokenizer", "vocab_size", "eos_token_id", "prompt_length", "device", "batch_size", "key"):
        with pytest.raises(InvalidRequest, match=rf"processors\.it\.{name}"):
            sampler.add("a", GREEDY.replace(processors={"it": {"word": "b", name: 1}}))
    sampler.add("a", GREEDY.replace(processors={"it": {"word": "b"}}), prompt_ids=[0, 1])
    assert step(sampler, "a").errors["a"].endswith("(1, 4, 3, 2, 'cpu', 1, 7) [[0, 1]] torch.int64 (1, 4)")


@pytest.mark.parametrize(
    ("cls", "config", "cause"),
    [
        (transformers.TopKLogitsWarper, {"top_k": 0}, "`top_k` has to be a strictly positive integer"),
        (transformers.TopKLogitsWarper, {"top_k": "many"}, r"processors\.it\.top_k"),
        (transformers.MinLengthLogitsProcessor, {"min_length": 3}, "needs an EOS token"),
        (SynthID, table.SYNTH_ID | {"sampling_table_size": 2**40}, r"processors\.it\.sampling_table_size"),
    ],
)
def test_a_bad_config_is_refused_at_admission(cls, config, cause):
    with pytest.raises(InvalidRequest, match=cause):
        loaded([from_transformers(cls, name="it")], a=GREEDY.replace(processors={"it": config}))


class Parser(transformers.LogitsProcessor):
    def __init__(self):
        self.native = Native()

    def __call__(self, input_ids, scores):
        self.native.count += 1
        return scores.index_fill(1, torch.tensor(self.native.count), 100)


def test_a_class_whose_state_cannot_be_copied_is_built_again_and_replayed():
    sampler = loaded([from_transformers(Parser, name="it")], a=using("it"))
    assert [tokens(sampler, "a", commit=commit) for commit in (True, False, False, True)] == [[1], [2], [2], [2]]
    sampler.restore("b", sampler.snapshot("a"))
    assert tokens(sampler, "ab") == [3, 3]


class Cooling(transformers.LogitsProcessor):
    """Keeps a running mean of the largest score."""

    mean = 0.0

    def __call__(self, input_ids, scores):
        self.mean = 0.9 * self.mean + 0.1 * scores.max()
        return scores - self.mean


def test_state_from_the_scores_fails_its_own_request_after_a_restore():
    sampler = loaded([from_transformers(Cooling(), name="it")], a=using("it"))
    step(sampler, "a")
    sampler.restore("b", sampler.snapshot("a"))
    errors = step(sampler, "ab").errors
    assert list(errors) == ["b"] and "such as on earlier logits" in errors["b"]


def test_a_result_of_another_shape_fails_the_request():
    sampler = loaded([from_transformers(lambda input_ids, scores: scores[:, :2], name="it")], a=using("it"))
    assert step(sampler, "a").errors["a"].endswith("it must return scores of shape (1, 4), got (1, 2)")


@pytest.mark.parametrize(
    ("make", "fixed", "cause"),
    [
        (transformers.EncoderRepetitionPenaltyLogitsProcessor, {}, "needs an encoder's ids"),
        (transformers.EncoderRepetitionPenaltyLogitsProcessor(2.0, torch.ones(2, 3)), {}, "batch_size of 2"),
        (transformers.PrefixConstrainedLogitsProcessor, {}, "cannot give `prefix_allowed_tokens_fn` as JSON"),
        (transformers.PrefixConstrainedLogitsProcessor(print, 4), {}, "num_beams of 4"),
        (transformers.WhisperTimeStampLogitsProcessor, {}, "cannot give `generate_config` as JSON"),
        (transformers.LogitsProcessorList([transformers.ClassifierFreeGuidanceLogitsProcessor(2)]), {}, "second row"),
        (transformers.LogitsProcessor, {}, "only the base class"),
        (transformers.TopKLogitsWarper, {"k": 1}, "unexpected keyword argument 'k'"),
        (transformers.TopKLogitsWarper, {"top_k": -1}, "strictly positive"),
        (transformers.TopKLogitsWarper(1), {"top_k": 1}, "only a class takes arguments"),
        (Spy, {"batch_size": 8}, "batch_size of 8"),
        (Parser(), {}, "register its class instead"),
        ("TopKLogitsWarper", {}, "must be a LogitsProcessor"),
    ],
)
def test_what_cannot_work_is_refused_at_registration(make, fixed, cause):
    with pytest.raises(TypeError, match=f"cannot register .*{cause}"):
        from_transformers(make, name="it", **fixed)
