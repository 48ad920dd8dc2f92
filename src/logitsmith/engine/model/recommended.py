"""The sampling settings that a model's authors recommend, in its generation_config.json."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from logitsmith.params import SamplingParams
from logitsmith.params.errors import brief, first_line

_FILE = "generation_config.json"
# The file's names are those of `SamplingParams`. Lengths are left out: a model's are seldom meant for every request.
_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
)


def recommended_settings(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The `SamplingParams` fields that the file sets, and none of transformers' defaults. Raises `ValueError`.

    A model without the file recommends nothing.
    """
    name = os.fspath(model)
    try:
        path = cached_file(name, _FILE)
    except OSError:
        return {}
    try:
        return _settings(json.loads(Path(path).read_bytes())) if path else {}
    except (OSError, ValueError) as error:
        raise ValueError(f"generation_config: cannot use the {_FILE} of {name!r}: {first_line(error)}") from error


def _settings(file: Any) -> dict[str, Any]:
    if not isinstance(file, dict):
        raise ValueError(f"it must hold a JSON object, got {brief(file)}")
    settings = {field: file[field] for field in _FIELDS if file.get(field) is not None}
    do_sample = file.get("do_sample")
    if not isinstance(do_sample, bool | None):
        raise ValueError(f"do_sample: must be true or false, got {brief(do_sample)}")
    if do_sample is False:
        settings["temperature"] = 0.0
    checked = SamplingParams(**settings)
    return {field: getattr(checked, field) for field in settings}
