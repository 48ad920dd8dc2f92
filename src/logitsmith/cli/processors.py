"""`logitsmith processors`: what requests can turn on, and with which arguments."""

import json
import textwrap
from typing import Annotated, Any

import pydantic
import typer

from logitsmith.cli._terminal import printable, write_json


def command(
    processors: Annotated[
        list[str] | None, typer.Option("--processor", metavar="MODULE:CLASS", help="List this too; may be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each config's schema.")] = False,
) -> None:
    """List the built-in and installed processors that requests can name, with their arguments."""
    from logitsmith.registry.registry import Registry

    registry = Registry(processors or ())
    listed = [each for each in registry.ordered if each not in registry.by_field] + registry.unconfigured
    entries = [_entry(each) for each in listed]
    if as_json:
        write_json(entries)
    else:
        print(printable("\n\n".join(map(_text, entries))))


def _entry(processor: Any) -> dict[str, Any]:
    """Settings are listed by name alone: their values, defaults included, may be secret."""
    from logitsmith import DenseProcessor, Processor

    summary = " ".join((processor.__doc__ or "").strip().split("\n\n")[0].split())
    entry = {"name": processor.__name__, "kind": "batch", "class": f"{processor.__module__}:{processor.__qualname__}"}
    if not issubclass(processor, Processor):
        return entry | {"summary": summary}
    return entry | {
        "name": getattr(processor, "name", processor.__name__),
        "kind": "dense" if issubclass(processor, DenseProcessor) else "sparse",
        "summary": summary,
        "always": processor.always,
        "available": processor.settings is not None,
        "settings": list(processor.Settings.model_fields),
        "config": _schema(processor.Config),
    }


def _schema(model: type[pydantic.BaseModel]) -> dict[str, Any]:
    try:
        return model.model_json_schema()
    except pydantic.PydanticUserError:  # a field of a type that JSON Schema cannot describe
        required = [name for name, field in model.model_fields.items() if field.is_required()]
        return {"properties": {name: {} for name in model.model_fields}, "required": required}


def _text(entry: dict[str, Any]) -> str:
    marks = [entry["kind"]]
    if entry.get("always"):
        marks.append("always on")
    if not entry.get("available", True):
        marks.append("off until its settings are given")
    lines = textwrap.wrap(entry["summary"], 110)
    if entry["kind"] == "batch":
        lines.append("Sees every request, and reads its own keys of extra_args.")
    else:
        lines += _arguments(entry["config"])
        if entry["settings"]:
            lines.append(f"Set by the operator: {', '.join(entry['settings'])}")
    return "\n    ".join([f"{entry['name']} ({', '.join(marks)})  {entry['class']}", *lines])


def _arguments(schema: dict[str, Any]) -> list[str]:
    lines = []
    for name, field in schema.get("properties", {}).items():
        default = f" = {json.dumps(field['default'])}" if "default" in field else ""
        required = ", required" if name in schema.get("required", ()) else ""
        lines.append(f"- {name}: {_type(field)}{default}{required}  {field.get('description', '')}".rstrip())
    return lines or ["No arguments."]


def _type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"]))
    if schema.get("type") == "array":
        return f"[{_type(schema.get('items') or {})}]"
    return str(schema.get("type") or schema.get("$ref", "any").rpartition("/")[2])
