"""SGLang imports its compiled kernels on a CPU too, but these tests need the work of none of them."""

import functools


def _absent(name, *arguments, **named):
    raise NotImplementedError(f"sgl_kernel.{name} needs SGLang's compiled kernels")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_absent, name)


def copy_all_layer_kv_cache_cpu(*arguments, **named):
    """A server that speculates calls this as it starts, to warm it up on an empty cache."""
