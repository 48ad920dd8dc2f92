"""SGLang imports its compiled kernels on a CPU too, but the settings of these tests call none of them."""

import functools


def _absent(name, *arguments, **named):
    raise NotImplementedError(f"sgl_kernel.{name} needs SGLang's compiled kernels")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_absent, name)
