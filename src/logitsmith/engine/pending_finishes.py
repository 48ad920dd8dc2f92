"""Last deltas that wait for their telemetry, outside the batch, so that no other request waits with them."""

from collections.abc import Container, Hashable

from logitsmith.engine.results import Delta
from logitsmith.telemetry import Receipt


class PendingFinishes:
    def __init__(self) -> None:
        self._held: dict[int, tuple[Delta, Receipt]] = {}  # by the delta's identity, oldest first

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, delta: Delta, receipt: Receipt) -> None:
        self._held[id(delta)] = delta, receipt

    def without_held(self, deltas: list[Delta]) -> list[Delta]:
        return [delta for delta in deltas if id(delta) not in self._held] if self._held else deltas

    def ready(self) -> list[Delta]:
        """Remove and return the deltas whose records are stored, or lost."""
        return [self._pop(key) for key, (_, receipt) in list(self._held.items()) if receipt.wait(0)]

    def release(self, deltas: list[Delta], request_ids: Container[Hashable] | None = None) -> list[Delta]:
        """`deltas`, and all that are held for these requests. Records still on their way are marked as lost."""
        held = [key for key, (delta, _) in self._held.items() if request_ids is None or delta.request_id in request_ids]
        return self.without_held(deltas) + [self._pop(key) for key in held]

    def wait(self, seconds: float) -> None:
        if self._held:
            next(iter(self._held.values()))[1].wait(seconds)

    def _pop(self, key: int) -> Delta:
        delta, receipt = self._held.pop(key)
        delta.telemetry_lost = receipt.lost
        return delta
