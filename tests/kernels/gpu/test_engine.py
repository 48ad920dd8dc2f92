"""The engine on a tiny random model, which needs no download."""

import pytest

from logitsmith import LLM, SamplingParams
from tests.engine.tiny import random_prompts, save_model
from tests.kernels.gpu.watching import Watch
from tests.kernels.harness import effort
from tests.leaks import assert_idle

FIELDS = [
    {"temperature": 0, "frequency_penalty": 0.5},
    {"top_p": 0.9, "repetition_penalty": 1.3, "logprobs": 2, "n": 2},
    {"mirostat": 2},
]
LENGTH = effort(40, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_model(folder)
    return folder


def generate(folder, **options):
    """The prompts end near the end of a block, and the cache has no block to spare, so sequences are preempted."""
    llm = LLM(folder, kv_cache_tokens=128, **options)
    params = [SamplingParams(seed=3, max_tokens=LENGTH, ignore_eos=True, **own) for own in FIELDS]
    with Watch() as watch:
        results = llm.generate(random_prompts(31, 30, 5), params)
    assert_idle(llm._engine)
    assert llm._engine.counts().preemptions
    assert ("draw" in watch.names) == (options.get("backend") == "triton")
    outputs = [choice.token_ids for result in results for choice in result.choices]
    assert [len(output) for output in outputs] == [LENGTH] * 4
    return outputs


def test_it_writes_what_it_writes_on_the_cpu(target, folder):
    assert generate(folder, device=target.device, backend=target.backend) == generate(folder)


def test_in_bfloat16_it_writes_what_it_writes_on_the_portable_back_end(gpu, folder):
    options = {"device": gpu.device, "dtype": "bfloat16"}
    assert generate(folder, backend="triton", **options) == generate(folder, backend="portable", **options)
