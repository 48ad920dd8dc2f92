"""Our part of the custom arguments that a server passes on with a request. The rest is for other plug-ins."""

from collections.abc import Mapping
from typing import Any

from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.hosted import HostedParams
from logitsmith.params.sampling import NESTED_KEY, nested_fields
from logitsmith.registry.registry import Registry
from logitsmith.telemetry import target

_SET_BY_ADAPTERS = dict.fromkeys(HostedParams.model_fields.keys() - SamplingParams.model_fields, "unknown field")


def acts_on_every_request(registry: Registry) -> bool:
    return bool(registry.batch_processors) or any(each.always for each in registry.by_name.values())


def names_ours(given: Mapping[str, Any], registry: Registry) -> bool:
    """Whether the arguments hold our parameters, or turn a processor on."""
    return NESTED_KEY in given or not registry.by_name.keys().isdisjoint(given)


def own_fields(given: Mapping[str, Any], refused: Mapping[str, str]) -> dict[str, Any]:
    """The parameters under our key. `refused` has the reason for each that this host cannot take there."""
    own = nested_fields(given)
    for name, value in own.items():
        if reason := refused.get(name) or _SET_BY_ADAPTERS.get(name):
            raise refusal(f"extra_args.{NESTED_KEY}.{name}", value, reason)
    return own


def processor_arguments(given: Mapping[str, Any], registry: Registry) -> dict[str, Any]:
    """Keys that are not ours may hold any Python object, so they are kept only for installed batch processors."""
    if registry.batch_processors:
        return {key: value for key, value in given.items() if key not in (NESTED_KEY, *target.KEYS)}
    return {key: value for key, value in given.items() if key in registry.by_name}


def asks_for_a_log(given: Mapping[str, Any], *, has_sink: bool) -> bool:
    """With no sink, a `req_id` that comes with no flag is taken to be for someone else."""
    return given.get("req_id") is not None and (has_sink or any(given.get(flag) == 1 for flag in target.FLAGS))


def log_keys(given: Mapping[str, Any], *, has_sink: bool, choices: int, obstacle: str | None = None) -> dict[str, Any]:
    """The checked keys of a request that `asks_for_a_log`. `obstacle` is what keeps this server from logging."""
    keys = {key: value for key, value in given.items() if key in target.KEYS}
    target.target_of(keys)
    reasons = {
        "needs a server with LOGITSMITH_VALKEY_URL or LOGITSMITH_TELEMETRY_FILE": not has_sink,
        f"cannot be logged under {obstacle}": obstacle,
        "needs n=1 in this host, where several choices would share one log": choices > 1,
    }
    if reason := next((reason for reason, found in reasons.items() if found), None):
        raise refusal("extra_args.req_id", keys["req_id"], reason)
    return keys
