"""What an observer writes outside the sampler, such as a log, under a name that each request gives it."""

import dataclasses
import itertools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from logitsmith.params import SamplingParams
from logitsmith.params.errors import one_line
from logitsmith.registry import loading

PLACEHOLDER = "{request}"
Reader = Callable[[str], Any]


class SideOutput:
    """Each request of each run has a new label, so nothing has to be cleared, even in a store that outlives us."""

    def __init__(self, reader: Reader | str, variants: Sequence[SamplingParams]) -> None:
        self._read = _loaded(reader)
        self._prefix, self._numbers = f"check_{secrets.token_hex(4)}_", itertools.count()
        self._any_label = re.compile(self._prefix + r"\d{8}")
        self.was_found = False  # for any request
        if not all(PLACEHOLDER in repr((each.processors, each.extra_args)) for each in variants):
            raise ValueError(f'to read a side output, put "{PLACEHOLDER}" in the config where a request gives its name')

    def labelled(self, params: SamplingParams) -> tuple[SamplingParams, str]:
        """The parameters with a new label for the placeholder or for an earlier label, and that label."""
        label = f"{self._prefix}{next(self._numbers):08}"
        configs = self.unlabelled({"processors": params.processors, "extra_args": params.extra_args})
        return params.replace(**_plain(configs, lambda text: text.replace(PLACEHOLDER, label))), label

    def unlabelled(self, value: Any) -> Any:
        """The value as lists and dicts that can be compared between runs."""
        return _plain(value, lambda text: self._any_label.sub(PLACEHOLDER, text))

    def read(self, label: str) -> Any:
        """None if there is nothing."""
        try:
            value = self.unlabelled(self._read(label))
        except (KeyError, FileNotFoundError):  # a request may leave before anything is written for it
            return None
        except Exception as error:
            raise ValueError(f"cannot read the side output: {type(error).__name__}: {one_line(error)}") from error
        if value in (None, [], {}, ""):
            return None
        self.was_found = True
        return value


def _loaded(reader: Reader | str) -> Reader:
    try:
        found: Reader = loading.find(reader) if isinstance(reader, str) else reader
    except (Exception, SystemExit) as error:
        raise loading.load_error(f"{reader!r}, as module:function", error) from error
    if not callable(found):
        raise ValueError("the side output's reader must be a function of a request's name")
    return found


def _plain(value: Any, rewrite: Callable[[str], str]) -> Any:
    """A copy in which arrays, iterators and dataclasses are lists and dicts, and every text is rewritten."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes):
        return rewrite(value if isinstance(value, str) else value.decode("latin-1"))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {rewrite(key) if isinstance(key, str) else key: _plain(item, rewrite) for key, item in value.items()}
    if isinstance(value, Sequence) or hasattr(value, "__next__"):
        return [_plain(item, rewrite) for item in value]
    return value
