"""llama.cpp's sampler chain through its C API, for comparing results and speed.

Set LLAMA_CPP_LIB to the path of libllama (conda-forge's `llama.cpp` has one). Written against build 9222.
"""

import ctypes
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np
import torch

from logitsmith.bench.timing import Contender
from logitsmith.bench.workloads import history
from logitsmith.params.sampling import SamplingParams

VARIABLE = "LLAMA_CPP_LIB"
CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
_BIAS = np.dtype([("token", "i4"), ("bias", "f4")])
_ROOM = 4096  # tokens accepted after the history, in a window that covers everything


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class _ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", c_bool),)


_ARGUMENTS = {
    "chain_init": [_ChainParams],
    "chain_add": [c_void_p, c_void_p],
    "accept": [c_void_p, c_int32],
    "apply": [c_void_p, ctypes.POINTER(_Candidates)],
    "free": [c_void_p],
    "init_logit_bias": [c_int32, c_int32, c_void_p],
    "init_penalties": [c_int32, c_float, c_float, c_float],
    "init_dry": [c_void_p, c_int32, c_float, c_float, c_int32, c_int32, c_void_p, c_size_t],
    "init_temp_ext": [c_float, c_float, c_float],
    "init_top_n_sigma": [c_float],
    "init_min_p": [c_float, c_size_t],
    "init_top_k": [c_int32],
    "init_top_p": [c_float, c_size_t],
    "init_typical": [c_float, c_size_t],
    "init_xtc": [c_float, c_float, c_size_t, c_uint32],
    "init_greedy": [],
    "init_dist": [c_uint32],
    "init_mirostat_v2": [c_uint32, c_float, c_float],
    "init_adaptive_p": [c_float, c_float, c_uint32],
}


def available() -> bool:
    return bool(os.environ.get(VARIABLE))


def supports(params: SamplingParams) -> bool:
    """Whether llama.cpp has every sampler that `params` turns on."""
    if params.mirostat and params.adaptive_target >= 0:  # each of them draws, so a chain has room for only one
        return False
    return not (params.epsilon_cutoff or params.eta_cutoff or params.no_repeat_ngram_size or params.stats)


@functools.cache
def _api() -> dict:
    library = ctypes.CDLL(os.environ[VARIABLE])
    functions = {name: getattr(library, f"llama_sampler_{name}") for name in _ARGUMENTS}
    for name, function in functions.items():
        function.argtypes, function.restype = _ARGUMENTS[name], c_void_p if "init" in name else None
    return functions


def candidates(logits) -> np.ndarray:
    """One row as the array that a chain consumes. A benchmark can build it outside the timer."""
    array = np.zeros(len(logits), CANDIDATE)
    array["id"], array["logit"] = np.arange(len(logits)), logits
    return array


def stepper(params: SamplingParams, logits: torch.Tensor) -> Contender:
    """Its candidate arrays are built beforehand, and only copied in the timed call, as a chain overwrites them."""
    size = logits.shape[1]
    histories = (history(row, size) for row in range(len(logits)))
    chains = [Chain(params, size, prompt + output) for prompt, output in histories]
    originals = [candidates(row).view(np.uint8) for row in logits.numpy()]
    scratch = np.empty_like(originals[0])

    def step(_: torch.Tensor) -> None:
        for chain, original in zip(chains, originals, strict=True):
            np.copyto(scratch, original)
            chain.sample(scratch.view(CANDIDATE))

    return step


class Chain:
    """One request's samplers, in logitsmith's order.

    llama.cpp counts all of `history` in the frequency and presence penalties, prompt included. DRY runs with no
    sequence breakers, since llama.cpp needs a model's vocabulary to find them.
    """

    def __init__(self, params: SamplingParams, vocab_size: int, history: Sequence[int] = ()) -> None:
        self._api = _api()
        self._chain = self._api["chain_init"](_ChainParams(no_perf=True))
        weakref.finalize(self, self._api["free"], self._chain)
        for name, *arguments in (*_edits(params, vocab_size, len(history) + _ROOM), *_selection(params)):
            self._api["chain_add"](self._chain, self._api[f"init_{name}"](*arguments))
        for token in history:
            self.accept(token)

    def accept(self, token: int) -> None:
        self._api["accept"](self._chain, token)

    def sample(self, array: np.ndarray) -> int:
        """Draw from `candidates(row)`, which is overwritten, and accept the token."""
        left, selected = self._apply(array)
        token = int(left["id"][selected])
        self.accept(token)
        return token

    def draw(self, row) -> tuple[int, np.ndarray]:
        """Draw and accept a token. Also returns the probabilities that it was drawn from."""
        left, selected = self._apply(candidates(row))
        probabilities = np.zeros(len(row), np.float32)
        probabilities[left["id"]] = left["p"]
        token = int(left["id"][selected])
        self.accept(token)
        return token, probabilities

    def logits(self, row) -> np.ndarray:
        """The row after every sampler, with minus infinity for the tokens that were dropped."""
        left, _ = self._apply(candidates(row))
        result = np.full(len(row), -np.inf, np.float32)
        result[left["id"]] = left["logit"]
        return result

    def _apply(self, array: np.ndarray) -> tuple[np.ndarray, int]:
        view = _Candidates(array.ctypes.data, len(array), -1, False)
        self._api["apply"](self._chain, view)
        first = (view.data - array.ctypes.data) // CANDIDATE.itemsize  # XTC moves the start
        return array[first : first + view.size], view.selected


def _edits(params: SamplingParams, vocab_size: int, context: int) -> Iterator[tuple]:
    if params.logit_bias:
        biases = np.array(list(params.logit_bias.items()), _BIAS)
        yield "logit_bias", vocab_size, len(biases), biases.tobytes()
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    if penalties != (1, 0, 0):
        yield "penalties", context if params.penalty_last_n == -1 else params.penalty_last_n, *penalties
    if params.dry_multiplier:
        dry = (params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_penalty_last_n)
        yield "dry", None, context, *dry, None, 0


def _selection(params: SamplingParams) -> Iterator[tuple]:
    if params.temperature == 0:
        yield ("greedy",)
        return
    seed = (params.seed or 0) % 2**31
    temperature = [("temp_ext", params.temperature, params.dynatemp_range, params.dynatemp_exponent)]
    truncation = [
        (params.top_n_sigma > 0, ("top_n_sigma", params.top_n_sigma)),
        (params.min_p > 0, ("min_p", params.min_p, 1)),
        (params.top_k > 0, ("top_k", params.top_k)),
        (params.top_p < 1, ("top_p", params.top_p, 1)),
        (params.typical_p < 1, ("typical", params.typical_p, 1)),
        (params.xtc_probability > 0, ("xtc", params.xtc_probability, params.xtc_threshold, 1, seed)),
    ]
    chosen = [sampler for wanted, sampler in truncation if wanted]
    yield from [*chosen, *temperature] if params.temperature_last else [*temperature, *chosen]
    if params.mirostat:
        yield "mirostat_v2", seed, params.mirostat_tau, params.mirostat_eta
    elif params.adaptive_target >= 0:
        yield "adaptive_p", params.adaptive_target, params.adaptive_decay, seed
    else:
        yield "dist", seed
