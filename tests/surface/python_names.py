"""The public modules' names, as lines of text."""

import ast
import dataclasses
import enum
import importlib
import inspect
import textwrap
from pathlib import Path

import pydantic

MODULES = ("", ".batch", ".hosts.transformers", ".telemetry", ".testing")
# Users are given these, and never make them. Their constructors are private.
GIVEN = {"Choice", "Delta", "DenseRow", "Edits", "History", "Receipt", "Report", "Result", "Step", "TokenDetail"}
GIVEN |= {"DrawnToken", "Processed", "Snapshot", "Trace", "Update", "Verified", "Vocabulary"}
# Private, as docs/compatibility.md says.
INTERNAL = {"Telemetry.logs"}
# vLLM makes and calls the two classes, and `sample` overrides a method that only llama-cpp-python's loop calls.
CALLED_BY_HOSTS = {"Processors", "Worker", "Llama.sample"}
PROTOCOLS = ("__call__", "__contains__", "__enter__", "__len__")


def lines():
    for module in (importlib.import_module("logitsmith" + name) for name in MODULES):
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    for module in (importlib.import_module(f"logitsmith.hosts.{host}") for host in ("vllm", "llama_cpp", "mlx")):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            yield from [path] if name in CALLED_BY_HOSTS else _describe_source(path, definition(module, name))


def definition(package, name):
    """The syntax tree of a function or class that cannot be imported without its host."""
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(package.__file__).parent.rglob("*.py"))
    (found,) = (node for tree in trees for node in tree.body if getattr(node, "name", None) == name)
    return found


def _describe_source(path, node):
    if isinstance(node, ast.FunctionDef):
        return [path + _source_signature(node)]
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    members = dict.fromkeys(_stored_attributes(methods["__init__"]), "")
    members |= {name: _source_signature(method) for name, method in methods.items()}
    public = [name for name in sorted(members) if _is_public(name) and f"{node.name}.{name}" not in CALLED_BY_HOSTS]
    return [path + members["__init__"], *(f"{path}.{name}{members[name]}" for name in public)]


def _source_signature(function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(function.args).removeprefix('self').removeprefix(', ')})"


def _is_public(name):
    return not name.startswith("_") or name in PROTOCOLS


def _describe(path, value):
    if not inspect.isclass(value):
        return [path + _signature(value)]
    if not path.endswith("." + value.__name__):
        return [f"{path} is {value.__name__}"]
    if issubclass(value, enum.Enum):
        return [f"{path}.{member.name}" for member in value]
    bases = [f"{path} extends {base.__name__}" for base in value.__bases__ if _is_public_base(base)]
    return [path + _constructor(value), *bases, *(f"{path}.{member}" for member in _members(value))]


def _is_public_base(base):
    return base.__name__ not in ("object", "tuple", "ABC", "Generic", "Protocol") and base.__name__[0] != "_"


def _constructor(cls):
    has_none = cls.__name__ in GIVEN or "__init__" not in vars(cls) or getattr(cls, "_is_protocol", False)
    return "" if has_none else _signature(cls.__init__)


def _members(cls):
    names = {*vars(cls), *inspect.get_annotations(cls), *_set_by_constructor(cls), *getattr(cls, "_fields", ())}
    names = {name for name in names if f"{cls.__name__}.{name}" not in INTERNAL}
    if issubclass(cls, pydantic.BaseModel):  # its fields are listed with their ranges, as parameters
        names = {name for name in names - set(cls.model_fields) if not name.startswith("model_")}
    for name in sorted(filter(_is_public, names)):
        member = getattr(cls, name, None)
        abstract = " must be written" * getattr(member, "__isabstractmethod__", False)
        yield name + _signature(member) + abstract if inspect.isfunction(member) or inspect.ismethod(member) else name


def _set_by_constructor(cls):
    if dataclasses.is_dataclass(cls) or not inspect.isfunction(vars(cls).get("__init__")):
        return []
    return _stored_attributes(ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))))


def _stored_attributes(tree):
    nodes = ast.walk(tree)
    return [node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]


def _signature(function):
    """Names, kinds and defaults. Annotations are left out, since they print differently in each Python."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))
