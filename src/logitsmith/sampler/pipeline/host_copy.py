"""Results on their way from a device to the host."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray

from logitsmith.kernels.backend import Array


class HostCopy:
    """The copy starts at once, since a later one would wait for whatever the caller queues on the device next."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        tensors = [torch.as_tensor(array) for array in arrays]
        if tensors[0].is_cuda:
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._arrival = torch.cuda.current_stream(tensors[0].device).record_event()
        else:
            self._copies, self._arrival = [tensor.clone() for tensor in tensors], None

    def wait(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()

    def read(self) -> list[NDArray[Any]]:
        self.wait()
        return [tensor.cpu().numpy() for tensor in self._copies]
