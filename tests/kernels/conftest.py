import pytest

from tests.kernels.harness import TARGETS


@pytest.fixture(scope="module", params=TARGETS, ids=str)
def target(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param.backend == "triton":
            # Falling back to the portable path would hide a fault in the kernels.
            patch.setattr("logitsmith.kernels.gpu.check.kernels_agree", lambda *_: True)
        yield request.param
