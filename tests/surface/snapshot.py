"""All that is public, one fact to a line. `python -m tests.surface.snapshot` rewrites snapshot.txt."""

import ast
import enum
import importlib
import json
import re
import tempfile
import tomllib
import typing
from pathlib import Path

import typer.main

from logitsmith import SamplingParams
from logitsmith.cli import _application, _program
from logitsmith.hosts import sglang
from logitsmith.hosts.vllm.config import VllmSettings
from logitsmith.registry.loading import GROUP
from logitsmith.registry.registry import Registry
from logitsmith.telemetry.target import KEYS
from tests.surface import python_names, running

PATH = Path(__file__).with_name("snapshot.txt")
SOURCE = Path(__file__).parents[2] / "src"
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_BOUNDS |= {"minItems": "size>=", "maxItems": "size<=", "minLength": "size>=", "maxLength": "size<="}


def current(folder):
    """`folder` is for a small model and what it writes."""
    with running.server(folder) as client:
        sections = {
            "Python": python_names.lines(),
            "Parameters": _parameters(),
            "Commands": _commands(),
            "Settings": _settings(),
            "Routes and request fields": _routes(client),
            "Replies": running.reply_fields(client),
            "Metrics": running.metrics(client),
            "Files and JSON output": running.written_fields(folder),
        }
        return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


def _parameters():
    yield from _fields("parameter", SamplingParams.model_json_schema())
    yield from (f"parameter extra_args.{key}" for key in ("logitsmith", *KEYS))
    registry = Registry(())
    for name, processor in sorted(registry.by_name.items()):
        if processor.__module__.startswith("logitsmith."):
            yield from _fields(f"processor {name}", processor.Config.model_json_schema())


def _fields(label, schema, skipped=()):
    """An object's fields, then those of each object that they refer to."""
    yield from _own_fields(f"{label} ", schema, skipped)
    for name, nested in sorted(schema.get("$defs", {}).items()):
        yield from _own_fields(f"{label} {name}.", nested)


def _own_fields(prefix, schema, skipped=()):
    for name, field in sorted(schema.get("properties", {}).items()):
        default = f" = {json.dumps(field['default'], sort_keys=True)}" if field.get("default") is not None else ""
        if name not in skipped:
            yield f"{prefix}{name}: {_type(field)}{default}" + " required" * (name in schema.get("required", ()))


def _type(schema):
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_type, options))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return " | ".join(map(json.dumps, values))
    name = f"[{_type(schema['items'])}]" if "items" in schema else schema.get("type") or schema.get("$ref", "any")
    bounds = ", ".join(f"{sign}{int(schema[key])}" for key, sign in _BOUNDS.items() if key in schema)
    return name.removeprefix("#/$defs/").removeprefix("#/components/schemas/") + f"({bounds})" * bool(bounds)


def _commands():
    program, hints = typer.main.get_command(_application()), typing.get_type_hints(_program)
    yield from sorted(f"logitsmith {_option(each, hints[each.name])}" for each in program.params)
    for name, command in sorted(program.commands.items()):
        hints = typing.get_type_hints(importlib.import_module(f"logitsmith.cli.{name}").command)
        yield from sorted(f"logitsmith {name} {_option(each, hints[each.name])}" for each in command.params)


def _kind(hint):
    """What a flag's value is read as, without the list or the None around it."""
    if inner := typing.get_args(hint):
        return _kind(inner[0])
    return "|".join(hint) if issubclass(hint, enum.Enum) else hint.__name__


def _option(option, hint):
    names = (
        option.name.upper() if option.param_type_name == "argument" else " ".join(option.opts + option.secondary_opts)
    )
    takes_value = option.param_type_name == "option" and _kind(hint) != "bool"
    parts = [names, f"<{_kind(hint)}>" * takes_value, "..." * ("list" in str(hint)), "required" * option.required]
    parts += [f"= {option.default!r}" * (option.default is not None), f"or ${option.envvar}" * bool(option.envvar)]
    return " ".join(filter(None, parts))


def _settings():
    named = {
        name for path in SOURCE.rglob("*.py") for name in re.findall(r"LOGITSMITH_[A-Z0-9_]+", path.read_text("utf-8"))
    }
    named |= {f"LOGITSMITH_{name.upper()}" for name in VllmSettings.model_fields}
    yield from (f"environment {name}" for name in sorted(named))
    yield from _fields("vllm setting", VllmSettings.model_json_schema())
    for field in python_names.definition(sglang, "SglangSettings").body:  # only those that vLLM lacks
        yield f"sglang setting {ast.unparse(field)}"
    yield f"entry-point group {GROUP}"
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"entry point {name} in {group}" for group, names in project["entry-points"].items() for name in names)
    yield from (f"extra {name}" for name in project["optional-dependencies"] if name != "dev")


def _routes(client):
    document = client.get("/openapi.json").json()
    yield from sorted(f"route {verb.upper()} {path}" for path, verbs in document["paths"].items() for verb in verbs)
    yield from (f"route GET {path}" for path in ("/", "/openapi.json") if client.get(path).is_success)
    shared = SamplingParams.model_json_schema()["properties"]
    for name, schema in sorted(document["components"]["schemas"].items()):
        if "ValidationError" in name or name in ("ErrorResponse", "StructuredOutputs"):
            continue  # FastAPI's own, or listed elsewhere
        as_listed = [key for key, field in schema["properties"].items() if _same(field, shared.get(key))]
        yield from _own_fields(f"request {name}.", schema, as_listed)
        if set(shared) <= set(schema["properties"]):
            yield f"request {name} takes every parameter"


def _same(field, parameter):
    return parameter is not None and (_type(field), field.get("default")) == (_type(parameter), parameter["default"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PATH.write_text(current(Path(scratch)), "utf-8", newline="\n")
