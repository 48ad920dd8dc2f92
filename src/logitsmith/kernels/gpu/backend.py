"""`TritonBackend`: the core of a step in at most four launches, and the portable back end for the rest."""

import torch
import triton

from logitsmith.kernels.backend import Outcome, Rows
from logitsmith.kernels.gpu import check
from logitsmith.kernels.gpu.fused import Fused
from logitsmith.kernels.portable import PortableBackend
from logitsmith.kernels.state import State


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if triton.knobs.runtime.interpret else "cuda")


class TritonBackend(PortableBackend):
    """The first logits decide on which device the state is mirrored. Each dtype is checked when it is first seen."""

    def __init__(self) -> None:
        self._fused: Fused | None = None

    def sample(self, logits: torch.Tensor, state: State, rows: Rows) -> Outcome:
        if logits.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a step keeps records on the host, which a replay would skip: call it outside the graph")
        if self._fused and logits.device != self._fused.device:
            raise ValueError(f"the logits are on {logits.device}, but the sampler's state is on {self._fused.device}")
        if not len(logits) or not check.kernels_agree(logits.device, logits.dtype, state.vocab_size):
            return super().sample(logits, state, rows)
        if self._fused is None:
            state.mirror = self._fused = Fused(state.vocab_size, logits.device)
        return self._fused.sample(logits, state, rows)

    def _new_mirror(self, state: State, device: torch.device) -> None:
        """A step that falls back keeps none, since the kernels may yet take another dtype and bring their own."""
