"""Hypothesis strategies for rows of logits and for requests, leaning to where samplers go wrong."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

from logitsmith import SamplingParams
from tests.kernels.harness import Request

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHAPES = ("peaked", "flat", "tied", "constant", "sparse", "floored", "shifted", "ramp", "narrow", "wild", "zeros")
LAYOUTS = ("contiguous", "padded", "strided", "transposed")


def make_row(shape, size, generator, dtype=torch.float32):
    limits, row = torch.finfo(dtype), generator.standard_normal(size)
    if shape == "peaked":
        row *= 2
        row[generator.integers(size, size=12)] += generator.uniform(6, 18, 12)
    elif shape == "tied":
        row = np.round(row * 2)
    elif shape == "constant":
        row[:] = row[0]
    elif shape in ("sparse", "floored"):
        dropped = generator.random(size) < generator.choice([0.3, 0.9, 0.999])
        dropped[generator.integers(size)] = False
        row = np.where(dropped, -np.inf if shape == "sparse" else limits.min, row * 3)
    elif shape == "shifted":
        row = row * 3 + generator.choice([-3000, -100, 100, 3000])
    elif shape == "ramp":
        row = np.sort(row * 3)[:: generator.choice([-1, 1])]
    elif shape == "narrow":
        row = 1 + row * 1e-6
    elif shape == "wild":
        row = np.clip(row * 10 ** generator.uniform(-3, 39, size), limits.min, limits.max)
    elif shape == "zeros":
        row = generator.choice([0.0, -0.0, -1.0], size)
    return torch.from_numpy(row.copy()).to(dtype)


def laid_out(logits, layout):
    """The same values with other strides. What lies between them would fail a row if it were read."""
    rows, size = logits.shape
    if layout == "padded":
        return logits.new_full((rows, size + 5), torch.nan)[:, 3 : size + 3].copy_(logits)
    if layout == "strided":
        return logits.new_full((rows, size * 2), torch.nan)[:, ::2].copy_(logits)
    return logits.T.contiguous().T if layout == "transposed" else logits


def _one_of(*values, low, high):
    return st.sampled_from(values) | st.integers(0, 999).map(lambda step: low + (high - low) * (step + 0.5) / 1000)


TEMPERATURES = _one_of(0, 1, 0.8, 1e-300, 1e-40, 1e-6, 0.02, 50, 1e6, 1e40, 1e300, low=0.2, high=2.5)
MASSES = _one_of(1e-300, 1e-9, 0.01, 0.9, 0.95, 0.9999, 1 - 1e-12, low=0, high=1)
PENALTIES = _one_of(-2, 2, low=-2, high=2)


def _core(size):
    return {
        "min_p": _one_of(1, 1e-300, 1e-20, 1e-4, 0.05, low=0, high=1),
        "top_k": st.sampled_from([1, 2, 50, 129, size - 1, size]) | st.integers(1, size),
        "top_p": MASSES,
    }


FURTHER = {
    "top_n_sigma": _one_of(1e-9, 1, 1e300, low=0, high=5),
    "typical_p": MASSES,
    "epsilon_cutoff": _one_of(1e-30, 3e-4, 0.999, low=0, high=0.1),
    "eta_cutoff": _one_of(1e-30, 3e-4, 0.999, low=0, high=0.1),
    "xtc_probability": st.sampled_from([1, 1, 0.5]),
    "dynatemp_range": _one_of(0.5, 100, low=0, high=2),
    "temperature_last": st.just(True),
}
_MODIFIERS = {
    "xtc_threshold": _one_of(0, 1e-4, 0.1, 0.5, 0.51, low=0, high=0.3),
    "dynatemp_exponent": st.sampled_from([1, 0, 0.5, 3]),
}
_PENALTIES = {
    "repetition_penalty": _one_of(1e-300, 1e-30, 1e30, 1e300, 2, low=0.5, high=2),
    "frequency_penalty": PENALTIES,
    "presence_penalty": PENALTIES,
    "penalty_last_n": st.integers(0, 40),
    "min_tokens": st.integers(1, 40),
}


def _some(draw, options, most):
    names = draw(st.lists(st.sampled_from(sorted(options)), max_size=most, unique=True))
    return {name: draw(options[name]) for name in names}


def _tokens(row, generator):
    """A function that picks token ids, half of them among the likeliest, where an edit matters."""
    likeliest = row.float().topk(min(8, len(row))).indices.numpy()

    def pick(most):
        count = generator.integers(1, most + 1)
        anywhere = generator.integers(len(row), size=count)
        return np.where(generator.random(count) < 0.5, generator.choice(likeliest, count), anywhere).tolist()

    return pick


def _edits(draw, pick, generator):
    spared = pick(1)  # parameters that leave no first token are refused, not sampled
    options = {
        "logit_bias": lambda: {token: generator.choice([-100, 100, *generator.normal(0, 3, 8)]) for token in pick(200)},
        "allowed_token_ids": lambda: pick(600) + spared,
        "bad_words_ids": lambda: [word for word in (pick(2) for _ in range(6)) if word != spared],
        "stop_token_ids": lambda: pick(12),
        "penalty_exempt_ids": lambda: pick(4),
        "processors": lambda: {"editor": _editor(pick, generator)},
    }
    names = draw(st.lists(st.sampled_from(sorted(options)), max_size=4, unique=True))
    return {name: options[name]() for name in names} | _some(draw, _PENALTIES, 4)


def _editor(pick, generator):
    biases = [(token, generator.integers(-40, 40).item() / 4) for token in pick(30)]  # their sums are exact
    return {"biases": biases, "banned": pick(4), "allowed": pick(300) if generator.random() < 0.3 else None}


@st.composite
def requests(draw, row, generator, *, further, edited):
    fields = {"seed": draw(st.integers(0, 2**63 - 1)), "temperature": draw(TEMPERATURES)}
    fields |= _some(draw, _core(len(row)), 3)
    if further:
        fields |= _some(draw, FURTHER, 3) | {name: draw(values) for name, values in _MODIFIERS.items()}
    if draw(st.booleans()):
        fields["logprobs"] = draw(st.sampled_from([0, 1, 5, 20, 200]))
        fields["logprobs_mode"] = draw(st.sampled_from(["raw", "temperature", "processed"]))
    pick = _tokens(row, generator)
    fields |= _edits(draw, pick, generator) if edited else {}
    if (row[row.isfinite()].float().abs() > 1e20).any() or not 1e-9 < fields.get("repetition_penalty", 1) < 1e9:
        fields["temperature"] = min(fields["temperature"], 1e20)  # the one limit that the manual states
    return Request(SamplingParams(stats=draw(st.booleans()), **fields), pick(300), pick(40)[1:])


@dataclass
class Case:
    logits: torch.Tensor
    requests: list[Request]


# Around the edges of 16-lane vectors, 32-bit mask words, 128-logit blocks and the GPU's tiles.
SIZES = st.sampled_from([1, 2, 3, 15, 17, 32, 127, 128, 129, 1000, 2048, 2049, 4999, 8192, 20011]) | st.integers(
    1, 6000
)


@st.composite
def cases(draw, *, further=False, edited=False, sizes=SIZES):
    size, dtype = draw(sizes), draw(st.sampled_from(DTYPES))
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    shapes = draw(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=5))
    logits = torch.stack([make_row(shape, size, generator, dtype) for shape in shapes])
    asked = [draw(requests(row, generator, further=further, edited=edited)) for row in logits]
    return Case(laid_out(logits, draw(st.sampled_from(LAYOUTS))), asked)
