import pytest

from tests.kernels.harness import TARGETS


@pytest.fixture(scope="module", params=TARGETS, ids=str)
def target(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param.backend == "triton":
            # Falling back to the portable path would hide a fault in the kernels.
            patch.setattr("logitsmith.kernels.gpu.check.kernels_agree", lambda *_: True)
        if request.param.backend == "triton" and request.param.device == "cpu":
            _speed_up_interpreter(patch)
        yield request.param


def _speed_up_interpreter(patch):
    """It patches Triton's language afresh at each call inside a kernel, which takes most of its time. Once will do."""
    from triton.runtime.interpreter import InterpretedFunction

    original, modules = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in modules:
            return function.rewrite()(*args, **kwargs)
        modules.add(function.fn.__module__)
        return original(function, *args, **kwargs)

    patch.setattr(InterpretedFunction, "__call__", call)
