"""Published files for vLLM's V1 interface, unchanged. They are not part of the project, so these skip without them.

Copy them to a folder, under these names, and set VLLM_CLASSES to its path.

    vllm_{custom,custom_req,custom_req_init,dry}.py  vLLM 0.32's source, in examples/features/logits_processor
    vllm_builtin.py                                  the same, in vllm/v1/sample/logits_processor
    spyre_golden_token_injector.py                   vllm-spyre 1.10, in vllm_spyre/v1/sample
    sendnn_golden_token_injector.py                  sendnn-inference 2.6, in sendnn_inference/v1/sample
    mineru_no_repeat_ngram.py                        mineru-vl-utils 2.0, as vllm_v1_no_repeat_ngram.py
"""

import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.registry.loading import load
from logitsmith.testing import check_processor
from tests.engine.tiny import make_tokenizer
from tests.plugins.aliasing import aliased
from tests.plugins.parts import GREEDY, asking, drawn_from, loaded, softmax, tokens

FOLDER = os.environ.get("VLLM_CLASSES")
NGRAMS = "mineru_no_repeat_ngram.py:VllmV1NoRepeatNGramLogitsProcessor"


@pytest.fixture(autouse=True)
def alias():
    if not FOLDER:
        pytest.skip("VLLM_CLASSES does not name a folder of published processors")
    with aliased():
        yield


@pytest.fixture
def loguru(monkeypatch):
    """MinerU's file imports it for one debugging line."""
    if importlib.util.find_spec("loguru") is None:
        monkeypatch.setitem(sys.modules, "loguru", mock.Mock())


def public(name):
    return load(f"{FOLDER}/{name}")


def outputs(processor, params, steps, tokenizer, preempt_at=None):
    """The greedy tokens of a request, beside a plain one, from logits that fall with the id."""
    sampler, row = Sampler(len(tokenizer), tokenizer=tokenizer, processors=[processor]), -torch.arange(len(tokenizer))
    sampler.add("a", params)
    sampler.add("b", GREEDY)
    for position in range(steps):
        if position == preempt_at:
            saved = sampler.snapshot("a")
            sampler.remove("a")
            sampler.restore("a", saved)
        sampler.step(row.float().repeat(2, 1), list("ab" if position % 2 else "ba"))
    assert not any(sampler.snapshot("b").output_ids)
    return list(sampler.snapshot("a").output_ids)


@pytest.mark.parametrize("name", ["custom.py:DummyLogitsProcessor", "custom_req.py:WrappedPerReqLogitsProcessor"])
def test_vllms_examples_force_their_token(name):
    processor = public(f"vllm_{name}")
    sampler = loaded([processor], a=asking(target_token=2), b=GREEDY)
    assert [tokens(sampler, "ab"), tokens(sampler, "ba")] == [[2, 0], [0, 2]]
    with pytest.raises(InvalidRequest, match="is not int"):
        sampler.add("c", asking(target_token="two"))
    assert check_processor(processor, {"target_token": 2}, schedules=1).changed


def test_vllms_example_that_acts_only_on_a_gpu():
    processor = public("vllm_custom_req_init.py:WrappedPerReqLogitsProcessor")

    class ToldOfAGpu(processor):
        def __init__(self, config, device, is_pin_memory):
            super().__init__(config, torch.device("cuda"), is_pin_memory)

    assert [tokens(loaded([each], a=asking(target_token=2)), "a") for each in (processor, ToldOfAGpu)] == [[0], [2]]


def test_vllms_own_bias_adds_to_the_samplers():
    sampler = loaded([public("vllm_builtin.py:LogitBiasLogitsProcessor")], a=SamplingParams(logit_bias={3: 1}))
    assert drawn_from(sampler, "a") == pytest.approx(softmax([3, 2, 1, 2]))


@pytest.mark.parametrize("package", ["spyre", "sendnn"])
def test_spyres_golden_tokens(package):
    params = asking(golden_token_injector={"expected_token_ids": [5, 0, 7]})
    # The built-in reads the same key, so the class is given the request under another.
    injector = public(f"{package}_golden_token_injector.py:GoldenTokenInjector")

    class Alone(injector):
        def add_req_states(self, given, prompt_ids, output_ids):
            return super().add_req_states(params, prompt_ids, output_ids) if given.extra_args else None

    assert outputs(Alone, asking(on=True), 4, make_tokenizer(), preempt_at=2) == [5, 0, 7, 0]
    assert outputs(injector, params, 4, make_tokenizer()) == [5, 0, 7, 0]


def test_minerus_n_grams(loguru):
    assert outputs(public(NGRAMS), asking(no_repeat_ngram_size=2), 7, make_tokenizer()) == [0, 0, 1, 0, 2, 0, 3]


def test_minerus_n_grams_are_lost_at_a_preemption_as_in_vllm(loguru):
    assert outputs(public(NGRAMS), asking(no_repeat_ngram_size=2), 5, make_tokenizer(), preempt_at=3)[3:] == [0, 0]


def test_vllms_example_for_v2_is_refused():
    with pytest.raises(ValueError, match="written for vLLM's V2 interface"):
        public("vllm_dry.py:DryState")
