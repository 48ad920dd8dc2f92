"""How the kernels are compiled: plain machine code, cached on disk under a digest of all their sources."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
from numba.core import event
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target

from logitsmith.kernels.cpu.cache import cache_for
from logitsmith.kernels.cpu.memory import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing and raise nothing, so they need neither reference counts nor checks for division by zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

logger = logging.getLogger("logitsmith")


def kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call, by position, with the types that its annotations give.

    Left to itself, Numba would compile it again for each literal argument and each width of float. With an annotation
    that is plain `Any`, the types are the caller's after all.
    """
    return cast(_Function, _subroutine(function, force_inline=False))


def inlined(function: _Function) -> _Function:
    """As `kernel`, for a function that is always to be merged into its callers."""
    return cast(_Function, _subroutine(function, force_inline=True))


def _subroutine(function: Callable[..., Any], *, force_inline: bool) -> Any:
    """An intrinsic that calls `function`, and compiles it on first use: so never, when the cache answers.

    `numba.njit` would optimise each function with all the code below it and make machine code of that, only for the
    entry point to do it all again. Leaving that work to the entry point saves a third of the first compile.
    """

    @cache
    def compile_for(arguments: tuple[Any, ...], result: Any) -> Any:
        options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": force_inline}
        flags = cpu_target.options.parse_as_flags(Flags(), options | _OPTIONS)
        flags.no_compile = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _LinkOnlyLibrary(target.codegen(), function.__name__)
        return compile_extra(typing, target, function, arguments, result, flags, locals={}, library=library)

    def define(_: Any, *arguments: Any) -> Any:
        hints, result = get_type_hints(function, include_extras=True), None
        if Any not in hints.values():
            result = _numba_type(hints.pop("return"))
            arguments = tuple(map(_numba_type, hints.values()))
        compiled = compile_for(arguments, result)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            return context.call_internal(builder, compiled.fndesc, signature, values)

        return compiled.signature, lower

    # Numba takes an intrinsic's name and parameters from its definition, and would pack `*arguments` into a tuple.
    first = Parameter("typing_context", Parameter.POSITIONAL_ONLY)
    vars(define)["__signature__"] = Signature([first, *Signature.from_callable(function).parameters.values()])
    define.__name__ = function.__name__
    return intrinsic(define)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is linked into an entry point, and is neither optimised nor run by itself."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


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
