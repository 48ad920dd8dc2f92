"""`PortableBackend`: rows go through the stages in chunks."""

from collections.abc import Iterator
from math import inf, nan

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitsmith.kernels.backend import Outcome, Rows
from logitsmith.kernels.layout import NONE, Stage, Status, Value
from logitsmith.kernels.portable import outputs, stages
from logitsmith.kernels.portable.batch import Batch
from logitsmith.kernels.portable.recent import RecentTokens
from logitsmith.kernels.portable.tensors import send, wide_dtype
from logitsmith.kernels.state import State

# Logits in one chunk of rows, which bounds temporary memory at some 60 bytes each. A CPU is fastest on what fits its
# caches. An accelerator is fastest on few launches, but a host such as vLLM leaves it little memory to spare.
_CPU_CHUNK = 2**19
_ACCELERATOR_CHUNK = 2**21


class PortableBackend:
    """Every decision is taken from the host's copy of the settings, so `sample` never waits for the device."""

    @torch.no_grad()
    def sample(self, logits: Tensor, state: State, rows: Rows) -> Outcome:
        if state.mirror is None and not logits.is_cpu:
            state.mirror = self._new_mirror(state, logits.device)
        results = _Results(len(logits), max(rows.top, 0), logits.device)
        for chunk in _chunks(logits, rows.slots):
            results.fill(chunk, stages.run(Batch(logits, state, rows, chunk), Stage.FINAL))
        return results.outcome()

    def export(
        self, logits: Tensor, state: State, rows: Rows, which: NDArray[np.int64], stage: Stage
    ) -> tuple[Tensor, NDArray[np.int64]]:
        exported, status = self.export_on_device(logits, state, rows, which, stage)
        return exported, status.cpu().numpy()

    @torch.no_grad()
    def export_on_device(
        self, logits: Tensor, state: State, rows: Rows, which: NDArray[np.int64], stage: Stage
    ) -> tuple[Tensor, Tensor]:
        """As `export`, with no wait: the status stays on the device."""
        blank = 0.0 if stage == Stage.FINAL else -inf
        exported = torch.full((len(which), logits.shape[1]), blank, dtype=torch.float32, device=logits.device)
        status = torch.full((len(which),), Status.SKIPPED, dtype=torch.int64, device=logits.device)
        for chunk in _chunks(logits, rows.slots[which]):
            batch = stages.run(Batch(logits, state, rows, which[chunk]), stage)
            index = batch.send(chunk)
            status[index] = batch.status()
            exported[index] = _at(batch, stage).where(status[index, None] == Status.OK, blank)
            del batch  # or it would live on beside the next chunk's
        return exported, status

    def _new_mirror(self, state: State, device: torch.device) -> RecentTokens | None:
        return RecentTokens(state, device)


def _at(batch: Batch, stage: Stage) -> Tensor:
    if stage == Stage.FINAL:
        return batch.probabilities().float()
    return batch.logits.clone() if stage == Stage.EDITED else batch.scaled()


def _chunks(logits: Tensor, slots: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    live = np.flatnonzero(slots != NONE)
    size = max((_CPU_CHUNK if logits.is_cpu else _ACCELERATOR_CHUNK) // logits.shape[1], 1)
    return (live[start : start + size] for start in range(0, len(live), size))


class _Results:
    def __init__(self, count: int, top: int, device: torch.device) -> None:
        self.tokens = torch.full((count,), NONE, dtype=torch.int64, device=device)
        self.status = torch.full((count,), Status.SKIPPED, dtype=torch.int64, device=device)
        self.values = torch.full((count, len(Value)), nan, dtype=wide_dtype(device), device=device)
        self.top_tokens = torch.full((count, top), NONE, dtype=torch.int64, device=device)
        self.top_logprobs = torch.full((count, top), -inf, dtype=wide_dtype(device), device=device)

    def fill(self, chunk: NDArray[np.int64], batch: Batch) -> None:
        index, tokens = batch.send(chunk), outputs.draw(batch)
        self.tokens[index], self.status[index] = tokens[:, 0], batch.status()
        if (which := batch.settings["logprobs"] != NONE).any():
            index, width = send(chunk[which], tokens.device), int(batch.settings["logprobs"].max())
            own, top, values = outputs.logprobs(outputs.described(batch, which), self.tokens[index, None], width)
            self.values[index, : Value.RANK + 1] = own
            self.top_tokens[index, :width], self.top_logprobs[index, :width] = top, values
        if (which := batch.settings["observed"] != 0).any():
            index = send(chunk[which], tokens.device)
            self.values[index, Value.SAMPLED_LOGPROB] = outputs.logprob(batch.select(which), self.tokens[index, None])
        if (which := batch.settings["stats"] != 0).any():
            index = send(chunk[which], tokens.device)
            self.values[index, Value.LOGIT :] = outputs.statistics(batch, which, self.tokens[index, None])

    def outcome(self) -> Outcome:
        failed = self.status != Status.OK
        return Outcome(
            self.tokens.masked_fill_(failed, NONE),
            self.status,
            self.values.masked_fill_(failed[:, None], nan),
            self.top_tokens.masked_fill_(failed[:, None], NONE),
            self.top_logprobs.masked_fill_(failed[:, None], -inf),
        )
