"""Gathers a request's sampling fields under our names, and keeps the client's names for its refusals."""

import re
from typing import Any

from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import combined, faults_of
from logitsmith.params.prediction import predicted_text
from logitsmith.params.sampling import with_valid

_LANGUAGES = ("json", "json_object", "regex", "choice", "grammar")  # the keys of `structured_outputs` that name one
_LANGUAGE_STEP = re.compile(rf"^\.(?:{'|'.join(_LANGUAGES)})\b")
# The values that other servers read as no limit. Ollama's -2 is "until the context is full".
_NO_LIMIT = {"max_tokens": (-1, -2), "thinking_token_budget": (-1,)}


class ClientNames:
    """For each parameter that was set through an alias, that alias."""

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        self.own_paths: tuple[str, ...] = ()  # what the client gave under our name, inside an aliased parameter

    def reworded(self, message: str, field: str | None) -> tuple[str, str | None]:
        if field is None or field not in self.aliases or message.startswith(self.own_paths):
            return message, field
        name, rest = self.aliases[field], message.removeprefix(field)
        if field == "structured_outputs":
            rest = _LANGUAGE_STEP.sub("", rest)  # the alias itself says which language it holds
        return (name + rest if rest.startswith((":", ".", "[")) else f"{name}: {message}"), name


class SamplingFields:
    def __init__(self, given: dict[str, Any], names: ClientNames) -> None:
        self.given, self.names = given, names

    def merge(self, name: str, parameter: str, value: Any) -> str | None:
        """Set a parameter that the client gave as `name`, or return the name under which it has another value.

        An empty list gives way to another name's value.
        """
        earlier = self.given.get(parameter)
        if value is None or (value == [] and earlier is not None):
            return None
        if parameter == "structured_outputs" and isinstance(earlier, dict) and isinstance(value, dict):
            earlier, value = self._with_options(earlier, value)
        if earlier in (None, []):
            self.names.aliases[parameter] = name
        elif earlier != value:
            return self.names.aliases.get(parameter, parameter)
        self.given[parameter] = value
        return None

    def params(self) -> SamplingParams:
        unlimited = {name: None for name, values in _NO_LIMIT.items() if self.given.get(name) in values}
        # Clients may send a prediction of any shape, since it cannot change the answer. Only its text is of use.
        prediction = predicted_text(self.given.get("prediction"))
        try:
            params = SamplingParams(**self.given | unlimited | {"prediction": prediction})
        except InvalidRequest as error:
            reworded = [InvalidRequest(*self.names.reworded(str(each), each.field)) for each in faults_of(error)]
            raise combined(reworded) from None
        # To ask for no limit is to set the field, which a model's recommended settings must then leave alone.
        return with_valid(params, **{name: getattr(params, name) for name in unlimited}) if unlimited else params

    def _with_options(self, earlier: dict[str, Any], language: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """`structured_outputs` may hold only options, such as `finish_in_budget`, for an alias's language."""
        given = {key: value for key, value in earlier.items() if value is not None}
        options = {key: value for key, value in given.items() if key not in _LANGUAGES}
        if "structured_outputs" not in self.names.aliases:
            self.names.own_paths = tuple(f"structured_outputs.{key}:" for key in options)
        has_language = any(given.get(key, False) is not False for key in _LANGUAGES)
        other_options = {key: value for key, value in language.items() if key not in _LANGUAGES}
        return (other_options | given if has_language else None), language | options
