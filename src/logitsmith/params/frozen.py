"""JSON data that cannot be changed, yet reads, compares and serialises as plain dicts and lists do."""

from typing import Any, NoReturn


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("SamplingParams is immutable")


class FrozenDict(dict[Any, Any]):
    """A copy of it is an ordinary dict, since the reason to copy one is to change it."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def __copy__(self) -> dict[Any, Any]:
        return dict(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return thawed(self)


class FrozenList(list[Any]):
    """As `FrozenDict`."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)

    def __copy__(self) -> list[Any]:
        return list(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return thawed(self)


def frozen(value: Any) -> Any:
    """JSON data, frozen at every depth."""
    return _converted(value, {dict: FrozenDict, list: FrozenList})


def thawed(value: Any) -> Any:
    """A copy of frozen data that may be changed at every depth."""
    return _converted(value, {FrozenDict: dict, FrozenList: list})


def _converted(value: Any, types: dict[type, type]) -> Any:
    if (new_type := types.get(type(value))) is None:
        return value
    is_dict = isinstance(value, dict)
    if types.keys().isdisjoint(map(type, value.values() if is_dict else value)):  # spares a large, flat value the loop
        return new_type(value)
    if is_dict:
        return new_type({key: _converted(item, types) for key, item in value.items()})
    return new_type([_converted(item, types) for item in value])
