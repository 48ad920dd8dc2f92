"""Changes to Triton's interpreter, for a process that runs the kernels in it."""

import dataclasses

import numpy as np
from triton.runtime import interpreter


def adapt() -> None:
    builder = interpreter.interpreter_builder
    type(builder).create_exp = _exp_as_on_a_gpu
    # Outside debug mode these checks are worked out and thrown away, which takes a third of the time.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_the_language_once()
    _let_scalars_bound_loops()


def _exp_as_on_a_gpu(builder, values):
    """There, float32 exp(x) is 2 to the rounded power x log2(e), which is less accurate than NumPy's."""
    narrow = values.data.dtype == np.float32
    return builder.unary_op(values, (lambda x: np.exp2(x * np.float32(np.log2(np.e)))) if narrow else np.exp)


def _patch_the_language_once() -> None:
    """It patches Triton's language afresh at each call inside a kernel, which takes most of its time."""
    original, modules = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in modules:
            return function.rewrite()(*args, **kwargs)
        modules.add(function.fn.__module__)
        return original(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


def _let_scalars_bound_loops() -> None:
    """Triton 3.6 calls `int` on the one-element array that holds a scalar, which recent NumPy refuses."""
    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
