"""Other servers' lists of samplers. The order here is fixed, but for the place of the temperature."""

import re
from typing import Any

from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal

_MOST_NAMES = 64
_LONGEST_TEXT = 2048

# A sampler is called by the parameter that turns it on.
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_TEMPERATURE = ("temperature", "dynatemp_range")
_CUTOFFS = ("epsilon_cutoff", "eta_cutoff")
_TRUNCATION = ("top_n_sigma", "min_p", "top_k", "top_p", "typical_p", *_CUTOFFS, "xtc_probability")
_FEEDBACK = ("mirostat", "adaptive_target")
_FIRST = (*_PENALTIES, "dry_multiplier")
_ALL = (*_FIRST, *_TEMPERATURE, *_TRUNCATION, *_FEEDBACK)

# The names in all three servers' lists. One that we lack stands for nothing, since its own field must be off.
_NAMES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _ALL},
    **dict.fromkeys(("temperature", "temp"), _TEMPERATURE),
    **dict.fromkeys(("typ_p", "typical", "typ"), ("typical_p",)),
    **dict.fromkeys(("tfs", "tfs_z", "top_a", "quadratic_sampling", "encoder_repetition_penalty"), ()),
    "penalties": _PENALTIES,
    "dry": ("dry_multiplier",),
    "nucleus": ("top_p",),
    "xtc": ("xtc_probability",),
    "adaptive_p": ("adaptive_target",),
    "no_repeat_ngram": (),  # a mask, and masks come first
}
_WEBUI_NAMES = _NAMES | {"temperature": ("temperature",), "dynamic_temperature": ("dynatemp_range",)}
_LLAMA_CPP_LETTERS = {"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p"}
_LLAMA_CPP_LETTERS |= {"p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature", "a": "adaptive_p"}
_KOBOLD_NUMBERS = dict(enumerate(("top_k", "top_a", "top_p", "tfs", "typ_p", "temperature", "penalties")))

# A front end sends its server's default order when the user has chosen none, so those orders ask for none.
_DEFAULT_ENDINGS = (
    (*_TRUNCATION, *_FEEDBACK),
    # llama.cpp's and KoboldCpp's, and the one in SillyTavern's preset for llama.cpp.
    ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc_probability", "adaptive_target"),
    ("top_n_sigma", "top_k", "typical_p", "xtc_probability", "top_p", "min_p", "adaptive_target"),
    # text-generation-webui's.
    ("top_n_sigma", "top_k", "top_p", "typical_p", *_CUTOFFS, "min_p", *reversed(_FEEDBACK), "xtc_probability"),
)


def follow_samplers(given: Any, params: SamplingParams) -> dict[str, Any]:
    """The changes to `params` that llama.cpp's list asks for. It turns off the samplers that it leaves out."""
    names = [_LLAMA_CPP_LETTERS.get(each, each) for each in given[:_LONGEST_TEXT]] if isinstance(given, str) else given
    # llama.cpp runs adaptive-p last, wherever the list has it.
    order = sorted(_samplers("samplers", names), key=lambda name: name == "adaptive_target")
    left_out = [name for name in _ALL if name not in (*order, *_CUTOFFS, "mirostat")]
    return {name: _off(name) for name in left_out} | _follow("samplers", order, params)


def follow_sampler_priority(given: Any, params: SamplingParams) -> dict[str, Any]:
    """The same for text-generation-webui's list. The samplers that it leaves out come first."""
    is_text = isinstance(given, str) and len(given) <= _LONGEST_TEXT
    order = _samplers("sampler_priority", re.findall(r"[^,\s]+", given) if is_text else given, _WEBUI_NAMES)
    return _follow("sampler_priority", [name for name in _ALL if name not in order] + order, params)


def follow_sampler_order(given: Any, params: SamplingParams) -> dict[str, Any]:
    """The same for KoboldCpp's list of numbers."""
    is_short = isinstance(given, list) and len(given) <= _MOST_NAMES
    if not is_short or not all(type(each) is int and each in _KOBOLD_NUMBERS for each in given):
        raise refusal("sampler_order", given, f"must be a list of up to {_MOST_NAMES} numbers from 0 to 6")
    return _follow("sampler_order", _samplers("sampler_order", [_KOBOLD_NUMBERS[each] for each in given]), params)


def _samplers(field: str, names: Any, known: dict[str, tuple[str, ...]] = _NAMES) -> list[str]:
    if not isinstance(names, list) or len(names) > _MOST_NAMES:
        raise refusal(field, names, f"must be a list of up to {_MOST_NAMES} samplers")
    order: list[str] = []
    for name in names:
        if not isinstance(name, str) or (samplers := known.get(name.replace("-", "_"))) is None:
            raise refusal(field, name, "must hold only the names of samplers, such as top_k")
        order += samplers
    return list(dict.fromkeys(order))


def _follow(field: str, order: list[str], params: SamplingParams) -> dict[str, Any]:
    on = [name for name in order if _is_on(name, params)]
    is_last = params.temperature_last or _has_temperature_last(order, on)
    compared = [name for name in on if not (is_last and name in _TEMPERATURE)]
    if not any(_is_in_order(compared, _FIRST + _TEMPERATURE + ending) for ending in _DEFAULT_ENDINGS):
        ours = ", ".join(name for name in _ALL if name in on)
        raise refusal(field, on, f"must keep the order {ours}, except that the temperature may come last")
    return {"temperature_last": True} if is_last else {}


def _has_temperature_last(order: list[str], on: list[str]) -> bool:
    """Whether the temperature follows some truncation, and precedes no truncation or penalty that is on."""
    places = [at for at, name in enumerate(order) if name == "temperature" or (name in _TEMPERATURE and name in on)]
    before, after = order[: min(places, default=0)], order[min(places, default=0) :]
    return not {*before}.isdisjoint(_TRUNCATION) and not {*after} & {*on} & {*_FIRST, *_TRUNCATION}


def _is_in_order(names: list[str], order: tuple[str, ...]) -> bool:
    return names == [name for name in order if name in names]


def _is_on(name: str, params: SamplingParams) -> bool:
    value = getattr(params, name)
    return bool(value != _off(name) and (value >= 0 or name in _PENALTIES))


def _off(name: str) -> Any:
    return SamplingParams.model_fields[name].default
