import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.peers import llama_cpp
from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.testing import check_processor
from tests.processors.repeats import LARGEST, detours, dry_penalties, edited_zeros, texts, tokenizer_of, walk

SPELLINGS = ["a", "b", "ab", "x:", "<", ">b"]
SIZE = len(SPELLINGS)

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.available(), reason=f"{llama_cpp.VARIABLE} does not name libllama")
settings_of_dry = st.fixed_dictionaries(
    {
        "dry_multiplier": st.sampled_from([0.8, 3.0]),
        "dry_base": st.sampled_from([1.0, 1.01, 1.75]),
        "dry_allowed_length": st.integers(1, 4),
        "dry_penalty_last_n": st.just(-1) | st.integers(0, 20),
    }
)


@pytest.fixture(scope="module")
def sampler():
    return Sampler(SIZE, tokenizer=tokenizer_of(SPELLINGS))


def penalties(history, sampler=None, **fields):
    """The penalised tokens after a history, which must be the same wherever the prompt ends."""
    sampler = Sampler(SIZE) if sampler is None else sampler
    params, cuts = SamplingParams(**{"dry_multiplier": 1, "dry_base": 2, **fields}), [0, 3, len(history)]
    for row, cut in enumerate(cuts):
        sampler.remove(row)
        sampler.add(row, params, prompt_ids=history[:cut], output_ids=history[cut:])
    first, *others = -edited_zeros(sampler, range(len(cuts)))
    np.testing.assert_array_equal(others, [first, first])
    return {token: float(first[token]) for token in np.flatnonzero(first).tolist()}


def test_each_token_pays_for_the_longest_repeat_that_it_extends():
    history = [0, 1, 2, 3, 4, 1, 2, 5, 2, 4, 0, 1, 2]
    assert penalties(history) == {3: 2, 5: 1}
    assert penalties(history, dry_allowed_length=1) == {3: 4, 5: 2, 4: 1}
    assert penalties(history, dry_penalty_last_n=12) == {3: 1, 5: 1}
    assert penalties(history, dry_penalty_last_n=0) == {}


def test_it_comes_after_the_repetition_penalty():
    sampler = Sampler(2)
    params = SamplingParams(dry_multiplier=1, dry_base=1, repetition_penalty=2)
    sampler.add("a", params, prompt_ids=[0, 0, 0])
    assert sampler.probabilities(torch.tensor([[4.0, 1.0]]), ["a"])[0].tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("multiplier", "base", "expected"),
    [
        (0.8, 1.75, LARGEST),
        (0.8, 1.0, 0.8),
        (0.8, 1.0001, 0.8 * 1.0001 ** (29_999 - 2)),
        (1e308, 1.0, LARGEST),
        (1e308, 1e308, LARGEST),
        (5e-324, 1e308, LARGEST),
        (1.0, 1 + 2**-52, 1.0),
    ],
)
def test_one_token_repeated_never_overflows(multiplier, base, expected):
    assert penalties([1] * 30_000, dry_multiplier=multiplier, dry_base=base) == {1: pytest.approx(expected)}


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("temperature", [0, 0.1, 1])
def test_the_largest_penalty_is_not_a_ban(backend, temperature):
    sampler = Sampler(SIZE, backend=backend)
    params = SamplingParams(dry_multiplier=0.8, temperature=temperature, logprobs=1, logprobs_mode="processed")
    sampler.add("cornered", params.replace(allowed_token_ids=[1]), prompt_ids=[1] * 3_000)
    sampler.add("free", params.replace(allowed_token_ids=[1, 2]), prompt_ids=[1] * 3_000)
    step = sampler.step(torch.full((2, SIZE), -1e38), ["cornered", "free"])
    assert step.token_ids.tolist() == [1, 2]
    assert step.logprobs.tolist() == [0, 0]


def test_conformance():
    dry = SamplingParams(dry_multiplier=0.8, dry_allowed_length=1)
    variants = [dry, dry.replace(dry_penalty_last_n=6), dry.replace(dry_sequence_breakers=["<>", "ba"])]
    report = check_processor(params=variants, tokenizer=tokenizer_of(SPELLINGS), eos_token_ids=[], schedules=6)
    assert report.changed > 0


@settings(max_examples=120)
@given(
    tokens=texts(SIZE, max_pieces=5),
    prompt_length=st.integers(0, 20),
    rewinds=detours(SIZE),
    fields=settings_of_dry,
    breakers=st.none() | st.lists(st.sampled_from([":", "<>", "ba", "aab", "b<>b", "ab"]), max_size=2),
)
def test_agrees_with_brute_force(sampler, tokens, prompt_length, rewinds, fields, breakers):
    params = SamplingParams(**fields, dry_sequence_breakers=breakers)
    for history in walk(sampler, params, tokens, prompt_length, rewinds):
        expected = dry_penalties(history, params, SPELLINGS, [":"] if breakers is None else breakers)
        np.testing.assert_allclose(-edited_zeros(sampler, ["walker"])[0], expected, rtol=1e-6)


def test_default_breakers_with_a_real_tokenizer(tokenizer):
    sampler = Sampler(len(tokenizer), tokenizer=tokenizer)

    def penalised(text, **fields):
        found = penalties(tokenizer.encode(text), sampler, **fields)
        return {tokenizer.decode(token): value for token, value in found.items()}

    dialogue = "\nAnn Lee: we go home now.\nAnn Lee"
    assert penalised(dialogue) == {}  # a colon may always come next
    assert penalised(dialogue + ":") == {}
    assert penalised(dialogue + ": we go home") == {" now": 2}
    assert penalised(dialogue + ": we go home", dry_sequence_breakers=[]) == {" now": 32}
    assert len(tokenizer.encode("鰯")) > 1
    assert penalised(" a鰯 b c d a鰯 b c", dry_sequence_breakers=["鰯"]) == {" d": 1}


def test_without_a_tokenizer_there_are_no_default_breakers_and_given_ones_are_refused():
    assert penalties([3, 3, 3], dry_sequence_breakers=[]) == penalties([3, 3, 3]) == {3: 1}
    with pytest.raises(InvalidRequest, match="needs a tokenizer") as refused:
        penalties([3, 3, 3], dry_sequence_breakers=["\n"])
    assert refused.value.field == "dry_sequence_breakers"


def test_requests_share_their_breakers(sampler):
    for multiplier in (1, 2):
        sampler.add(f"shares {multiplier}", SamplingParams(dry_multiplier=multiplier))
    first, second = (sampler._sequences[f"shares {multiplier}"].sparse[0] for multiplier in (1, 2))
    assert first.prepared is second.prepared


def test_listing_the_built_ins_loads_no_kernels():
    code = "import sys, logitsmith.processors; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def vector(array):
    """The three pointers of a C++ `std::vector` over a NumPy array."""
    return [array.ctypes.data, *[array.ctypes.data + array.nbytes] * 2]


def llama_cpp_dry(params, breakers):
    """llama.cpp's DRY from the constructor of its own tests, which takes breakers as token ids."""
    library = ctypes.CDLL(os.environ[llama_cpp.VARIABLE])
    make = getattr(library, "_Z30llama_sampler_init_dry_testingiffiiRKSt6vectorIS_IiSaIiEESaIS1_EE", None)
    if make is None:
        pytest.skip("this build of llama.cpp does not export llama_sampler_init_dry_testing")
    make.argtypes = [ctypes.c_int32, ctypes.c_float, ctypes.c_float, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p]
    make.restype = ctypes.c_void_p
    arrays = [np.array(breaker, np.int32) for breaker in breakers]
    inner = np.array([vector(array) for array in arrays], np.uintp)
    outer = np.array(vector(inner), np.uintp)
    fields = (params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_penalty_last_n)
    chain = llama_cpp.Chain(SamplingParams(), SIZE)
    chain._api["chain_add"](chain._chain, make(4096, *fields, outer.ctypes.data))
    return chain


@needs_llama_cpp
@given(tokens=texts(SIZE), fields=settings_of_dry)
def test_agrees_with_llama_cpp(sampler, tokens, fields):
    params = SamplingParams(**fields, dry_sequence_breakers=[])
    for history in walk(sampler, params, tokens, len(tokens) - min(len(tokens), 8), {}):
        theirs = llama_cpp.Chain(params, SIZE, history).logits(np.zeros(SIZE))
        np.testing.assert_allclose(edited_zeros(sampler, ["walker"])[0], theirs, rtol=1e-5)


@needs_llama_cpp
@given(tokens=texts(SIZE), fields=settings_of_dry)
def test_breakers_agree_with_llama_cpp(sampler, tokens, fields):
    assume(fields["dry_penalty_last_n"])  # that constructor crashes when DRY is off
    params = SamplingParams(**fields, dry_sequence_breakers=[":", "<>"])
    for history in walk(sampler, params, tokens, len(tokens) - min(len(tokens), 8), {}):
        chain = llama_cpp_dry(params, [[3], [4, 5]])
        for token in history:
            chain.accept(token)
        np.testing.assert_allclose(edited_zeros(sampler, ["walker"])[0], chain.logits(np.zeros(SIZE)), rtol=1e-5)
