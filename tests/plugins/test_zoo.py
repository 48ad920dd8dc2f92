"""The vLLM callables of logits-processor-zoo. To run these, `pip install --no-deps logits-processor-zoo`."""

import pytest
import torch

from logitsmith import Sampler
from logitsmith.batch import from_callable
from tests.plugins.parts import GREEDY

zoo = pytest.importorskip("logits_processor_zoo.vllm")

CONFIGS = {
    "GenLength": {"boost_factor": 2000.0},
    "CiteFromPrompt": {"boost_factor": 9.0, "conditional_boost_factor": 3.0},
    "ForceLastPhrase": {"phrase": " Thank you."},
    "MultipleChoice": {"choices": ["1", "2"], "boost_first_words": 1.0},
    "TriggerPhrase": {"phrase": " Wait, no.", "trigger_token_phrase": "<|im_end|>", "trigger_count": 2},
    "PreventHallucination": {"phrase": " Not sure."},
    "MaxTime": {"max_time": -1.0},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_in_a_batch_what_it_gives_when_called_directly(name, tokenizer):
    original, prompt = getattr(zoo, f"{name}LogitsProcessor"), tokenizer.encode("Which?\n1. Tea\n2. Coffee\nAnswer:")
    rows = torch.randn(12, len(tokenizer), generator=torch.Generator().manual_seed(0))
    rows[[2, 9], tokenizer.eos_token_id] = 30
    direct, expected = original(tokenizer=tokenizer, **CONFIGS[name]), []
    for row in rows:
        expected.append(int(direct(prompt, expected, row.clone()).argmax()))
    assert expected != rows.argmax(-1).tolist()

    sampler = Sampler(len(tokenizer), tokenizer=tokenizer, processors=[from_callable(original, name="zoo")])
    asking = GREEDY.replace(processors={"zoo": CONFIGS[name]})
    for request, params in {"a": asking, "plain": GREEDY, "b": asking}.items():
        sampler.add(request, params, prompt_ids=prompt)
    for row, token in zip(rows, expected, strict=True):
        sampler.step(row[None], ["b"], commit=False)
        assert sampler.step(row.expand(3, -1), ["a", "plain", "b"]).token_ids.tolist() == [token, row.argmax(), token]
