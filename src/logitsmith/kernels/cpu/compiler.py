"""How the kernels are compiled: plain machine code, cached on disk under a digest of all their sources."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
from numba.core import event
from numba.core.ccallback import CFunc

from logitsmith.kernels.cpu.cache import cache_for

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing and raise nothing, so they need neither reference counts nor checks for division by zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

logger = logging.getLogger("logitsmith")


def kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call, with the types that its annotations give.

    Left to itself, Numba would compile it again for each literal argument and each width of float. A parameter that
    is plain `Any` leaves it to Numba after all.
    """
    return cast(_Function, _Lazy(function, {}))


def inlined(function: _Function) -> _Function:
    """As `kernel`, for a small function that is always to be merged into its callers."""
    return cast(_Function, _Lazy(function, {"forceinline": True}))


def spliced(function: _Function) -> _Function:
    """For a function with one caller and many callees. Numba optimises all the code below a function anew for each
    function that it compiles, so splicing this one into its caller's source saves seconds."""
    return cast(_Function, numba.njit(inline="always", **_OPTIONS)(function))


class _Lazy:
    """Compiles when a kernel first refers to it, so that nothing is compiled when the cache answers."""

    def __init__(self, function: Callable[..., Any], options: dict[str, bool]) -> None:
        self._function = function
        self._options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **options, **_OPTIONS}

    @cached_property
    def _dispatcher(self) -> Any:
        hints = get_type_hints(self._function, include_extras=True)
        if Any in hints.values():
            return numba.njit(**self._options)(self._function)
        result = _numba_type(hints.pop("return"))
        return numba.njit(result(*map(_numba_type, hints.values())), **self._options)(self._function)

    @property
    def _numba_type_(self) -> Any:
        return numba.typeof(self._dispatcher)


def _numba_type(hint: Any) -> Any:
    """`Annotated[Any, numba_type]` names a type that Python lacks, such as a pointer."""
    if get_origin(hint) is Annotated:
        return get_args(hint)[1]
    if get_origin(hint) is tuple:
        return numba.types.Tuple([_numba_type(item) for item in get_args(hint)])
    if issubclass(hint, tuple):
        fields = get_type_hints(hint, include_extras=True).values()
        return numba.types.BaseTuple.from_types([_numba_type(field) for field in fields], hint)
    return {int: numba.int64, float: numba.float64, bool: numba.boolean, type(None): numba.void}[hint]


@cache
def source_digest() -> str:
    """Numba's cache notices an edit to the cached function's own file only, and would run stale code after others.

    It does hash a function's closure, so each entry point holds this digest in its closure.
    """
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *(here.parent / f"{name}.py" for name in ("backend", "layout", "rng"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources if path.exists())).hexdigest()


def entry_point(decorator: Any, signature: Any, function: Any, *, notice: str | None = None) -> Any:
    """Compile `function` now as `numba.njit` or `numba.cfunc` would, or load it from the cache.

    Those decorators have no way to take a cache of ours, so their few steps are spelled out here.
    """
    compiled: Any
    with event.install_listener("numba:run_pass", _Notice(notice)):
        if decorator is numba.cfunc:
            compiled = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(_OPTIONS))
            compiled._cache = cache_for(function)  # noqa: SLF001
            compiled.compile()
        else:
            compiled = decorator(**_OPTIONS)(function)
            compiled._cache = cache_for(function)  # noqa: SLF001
            compiled.compile(signature)
            compiled.disable_compile()
    return compiled


class _Notice(event.Listener):  # type: ignore[misc]
    """Says why the first call is slow, and stays silent when the cache answers."""

    def __init__(self, message: str | None) -> None:
        self._message = message

    def on_start(self, _: Any) -> None:
        if self._message:
            logger.warning(self._message)
            self._message = None

    def on_end(self, _: Any) -> None:
        pass
