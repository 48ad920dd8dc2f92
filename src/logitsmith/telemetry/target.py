"""What a request asks to have logged, from the keys of the normaliser-log format in its `extra_args`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from logitsmith.params import limits
from logitsmith.params.errors import refusal

FLAGS = ("normalization_constants", "entropy")
KEYS = ("req_id", *FLAGS)


class Target(NamedTuple):
    req_id: str
    flags: frozenset[str]  # those of FLAGS that are on


def target_of(extra_args: Mapping[str, Any] | None) -> Target | None:
    """None for a request that logs nothing. A bad key raises `InvalidRequest`."""
    if not extra_args or extra_args.get("req_id") is None:
        return None
    return Target(_req_id(extra_args["req_id"]), frozenset(name for name in FLAGS if _flag(name, extra_args.get(name))))


def key_of(req_id: str, choice: int) -> str:
    return f"{req_id}:{choice}" if choice else req_id


def _req_id(given: Any) -> str:
    req_id = str(given) if type(given) is int else given
    if not (isinstance(req_id, str) and 0 < len(req_id) <= limits.MAX_REQ_ID_LENGTH and req_id.isprintable()):
        raise refusal("extra_args.req_id", given, f"must be 1 to {limits.MAX_REQ_ID_LENGTH} printable characters")
    return req_id


def _flag(name: str, given: Any) -> bool:
    if given not in (None, 0, 1):  # vLLM hands booleans on as integers
        raise refusal(f"extra_args.{name}", given, "must be true or false")
    return bool(given)
