"""What each type of pydantic's errors says is allowed, in the words of JSON and not those of Python."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

NO_VALUE: Any = object()  # the value of a field that is missing
KEY = "[key]"  # in a path, this says that the step before it is the wrong value itself: a key of an object
MUST_BE = "must be "

# For each kind of value, the types of error that say that a value is not of that kind.
_KINDS = {
    "a whole number": "int_type int_parsing int_from_float",
    "a number": "float_type float_parsing decimal_type decimal_parsing",
    "text": "string_type bytes_type",
    "a list": "list_type tuple_type named_tuple_type set_type frozen_set_type deque_type iterable_type sequence_str "
    "arguments_type",
    "an object": "dict_type frozen_dict_type ordered_dict_type counter_type mapping_type model_type "
    "model_attributes_type dataclass_type",
    "null": "none_required",
    "JSON text": "json_type json_invalid",
    "a date such as 2030-01-31": "date_type date_parsing date_from_datetime_parsing",
    "a time such as 13:30:00": "time_type time_parsing",
    "a date and time such as 2030-01-31T13:30:00Z": "datetime_type datetime_parsing datetime_from_date_parsing "
    "datetime_object_invalid",
    "a duration such as 00:01:30": "time_delta_type time_delta_parsing",
    "a URL": "url_type url_parsing url_syntax_violation",
    "a UUID": "uuid_type uuid_parsing",
    "a fraction such as 1/3": "fraction_type fraction_parsing",
    "a complex number such as 1+2j": "complex_type complex_str_parsing",
    "a path": "path_type",
    "a regular expression": "pattern_type pattern_str_type pattern_bytes_type pattern_regex",
    "a size such as 64KiB": "byte_size byte_size_unit",
    "the name of a time zone": "zoneinfo_str",
    "a Python function": "callable_type",
}
_KIND_OF = {error_type: kind for kind, error_types in _KINDS.items() for error_type in error_types.split()}

# The names in braces are those of the error's context. `{s}` is the plural ending for the number before it.
_RULES = {
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "multiple_of": "must be a multiple of {multiple_of}",
    "finite_number": "must be a finite number",
    "int_parsing_size": "must have fewer digits",
    "decimal_max_digits": "must have at most {max_digits} digit{s}",
    "decimal_max_places": "must have at most {decimal_places} digit{s} after the point",
    "decimal_whole_digits": "must have at most {whole_digits} digit{s} before the point",
    "too_short": "must have at least {min_length} item{s}",
    "too_long": "must have at most {max_length} item{s}",
    "string_too_short": "must have at least {min_length} character{s}",
    "string_too_long": "must have at most {max_length} character{s}",
    "url_too_long": "must have at most {max_length} character{s}",
    "bytes_too_short": "must have at least {min_length} byte{s}",
    "bytes_too_long": "must have at most {max_length} byte{s}",
    "string_pattern_mismatch": "must match the pattern {pattern}",
    "string_unicode": "must be text that UTF-8 can encode",
    "string_not_ascii": "must be ASCII text",
    "bytes_invalid_encoding": "must be text in {encoding}",
    "base64_decode": "must be text in base64",
    "set_item_not_hashable": "must not be a list or an object",
    "invalid_key": "must be text",
    "date_from_datetime_inexact": "must be a date with no time of day",
    **dict.fromkeys(("date_past", "datetime_past"), "must be in the past"),
    **dict.fromkeys(("date_future", "datetime_future"), "must be in the future"),
    "timezone_naive": "must have no time zone",
    "timezone_aware": "must have a time zone",
    "timezone_offset": "must be in the time zone that is {tz_expected} second{s} ahead of UTC",
    "url_scheme": "must be a URL that starts with {expected_schemes}",
    "uuid_version": "must be a UUID of version {expected_version}",
    "path_not_file": "must be the path of a file",
    "path_not_directory": "must be the path of a folder",
    "path_not_socket": "must be the path of a socket",
    "path_exists": "must be a path that does not exist yet",
    "parent_does_not_exist": "must be a path in a folder that exists",
    "import_error": "must name something that Python can import",
    **dict.fromkeys(("recursion_loop", "recursion_depth_exceeded"), "must be nested less deeply"),
    **dict.fromkeys(("frozen_field", "frozen_instance"), "cannot be changed"),
    **dict.fromkeys(("extra_forbidden", "unexpected_keyword_argument", "no_such_attribute"), "unknown field"),
    "unexpected_positional_argument": "is one item too many",
    "multiple_argument_values": "must be given only once",
    **dict.fromkeys(("iteration_error", "get_attribute_error", "needs_python_object"), "cannot be read"),
    **dict.fromkeys(("missing_sentinel_error", "ellipsis_error"), "must be left out"),
    "default_factory_not_called": "has no default while another field is wrong",
    **dict.fromkeys(("union_tag_invalid", "union_tag_not_found"), "must have one of the forms that the field takes"),
    **dict.fromkeys(("predicate_failed", "not_operation_failed"), "is not allowed"),
    # No JSON can satisfy these, so the reader is a Python caller or the model's author, who needs the class's name.
    "is_instance_of": "must be a Python object of the class {class}",
    "dataclass_exact_type": "must be a Python object of the class {class_name}",
    "is_subclass_of": "must be a Python class derived from {class}",
}
_MISSING = ("missing", "missing_argument", "missing_keyword_only_argument", "missing_positional_only_argument")
_FLAG_ERRORS = ("bool_type", "bool_parsing")
_CHOICE_ERRORS = ("literal_error", "enum")

_JSON_WORDS = {"None": "null", "True": "true", "False": "false"}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PYDANTIC_OPENINGS = re.compile(r"^(?:Input|[Vv]alue) (?:should be|must be|is not)(?: (an?) valid)? ")


@dataclass(frozen=True)
class Complaint:
    path: tuple[Any, ...]
    type: str  # pydantic's name for the error
    rules: tuple[str, ...]  # it would be enough for the value to meet one
    value: Any
    cause: Any = None  # what a validator raised

    @property
    def allowed(self) -> str:
        """The rules as one, such as "must be text, true or false". Where there are several, all start alike."""
        *others, last = self.rules[:1] + tuple(rule.removeprefix(MUST_BE) for rule in self.rules[1:])
        return f"{', '.join(others)} or {last}" if others else last

    @property
    def is_about_key(self) -> bool:
        return len(self.path) > 1 and self.path[-1] == KEY

    @property
    def is_wrong_kind(self) -> bool:
        return self.type in _KIND_OF or self.type in _FLAG_ERRORS

    @property
    def is_wrong_choice(self) -> bool:
        return self.type in _CHOICE_ERRORS


def reworded(details: Any) -> Complaint:
    """`details` is an item of `ValidationError.errors()`."""
    path, error_type, value, context = tuple(details["loc"]), details["type"], details["input"], details.get("ctx", {})
    if error_type.startswith("union_tag") and (names := re.findall(r"'(\w+)'", context.get("discriminator", ""))):
        return _about_tag(path, names, value, context)
    if error_type in _MISSING:
        return _missing(path)
    if error_type == "is_instance_of" and context.get("class") == "Sequence":
        error_type = "list_type"
    elif error_type == "float_type" and type(value) is int:
        error_type = "int_parsing_size"
    elif error_type == "invalid_key":
        path += (KEY,)
    elif error_type == "too_long" and context.get("actual_length"):
        value = context["actual_length"]  # the first few items would not show what is wrong
    return Complaint(path, error_type, _rules(error_type, context, details["msg"]), value, context.get("error"))


def _missing(path: tuple[Any, ...]) -> Complaint:
    return Complaint(path, "missing", ("is required",), NO_VALUE)


def _about_tag(path: tuple[Any, ...], names: list[str], given: Any, context: dict[str, Any]) -> Complaint:
    """pydantic blames the whole object for the one field that chooses its model. `names` are that field's."""
    name = next((name for name in names if isinstance(given, Mapping) and name in given), names[-1])
    if "tag" not in context:
        return _missing((*path, name))
    tag = given.get(name) if isinstance(given, Mapping) else context["tag"]
    return Complaint((*path, name), "literal_error", _choices(context["expected_tags"]), tag)


def _rules(error_type: str, context: dict[str, Any], message: str) -> tuple[str, ...]:
    if error_type in _KIND_OF:
        return (MUST_BE + _KIND_OF[error_type],)
    if error_type in _FLAG_ERRORS:
        return "must be true", "must be false"
    if error_type in _CHOICE_ERRORS and "expected" in context:
        return _choices(context["expected"])
    if error_type.endswith("too_short") and context.get("min_length") == 1:
        return ("must not be empty",)
    if error_type in _RULES:
        try:
            return (_filled(_RULES[error_type], context),)
        except KeyError:  # a validator's own error, which has borrowed the name of one of pydantic's
            pass
    is_raised = error_type in ("value_error", "assertion_error") and "error" in context
    return (_as_clause(str(context["error"]) if is_raised else message),)


def _choices(expected: str) -> tuple[str, ...]:
    """pydantic lists them as Python would, as in `'a', None or <Colour.RED: 'red'>`."""
    words = re.findall(rf"{_QUOTED}|[^\s,<>]+", expected)
    return tuple(MUST_BE + _JSON_WORDS.get(word, word) for word in words if word != "or" and not word.endswith(":"))


def _filled(rule: str, context: dict[str, Any]) -> str:
    shown = {name: _number(value) for name, value in context.items() if f"{{{name}}}" in rule}
    return rule.format_map(shown | {"s": "" if "1" in shown.values() else "s"})


def _number(value: Any) -> str:
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer() and abs(value) < 1e16)
    return f"{int(value):,}" if is_whole else str(value)


def _as_clause(message: str) -> str:
    """A validator's own message, fit to stand between a field's name and its value."""
    line = message.strip().removesuffix(".") or "is not allowed"
    if opening := _PYDANTIC_OPENINGS.match(line):
        rest = line[opening.end() :]
        article = ("an " if rest[:1].lower() in "aeio" else "a ") if opening[1] else ""
        if article or "not" not in opening[0]:
            return MUST_BE + article + rest.partition(": ")[0]
    return line[0].lower() + line[1:] if line.split()[0][1:].islower() else line
