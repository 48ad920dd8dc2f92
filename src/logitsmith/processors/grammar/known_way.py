"""The way to finish that a sequence knows. It lives in the sequence's records, so snapshots and rewinds keep it."""

from logitsmith.contracts import DrawnToken, History
from logitsmith.contracts.drawn_token import keep_unchecked


class KnownWay:
    """A record is a change: whether a token has been replaced, how much of the way's end stays, and its new start."""

    def __init__(self, first_way: list[int]) -> None:
        self._first_way = first_way
        self.forget()

    def forget(self) -> None:
        """Call it when tokens are taken back."""
        self.tokens, self.has_replaced = self._first_way, False
        self._records_read = 0

    def read(self, history: History) -> None:
        for record in filter(None, history.records[self._records_read :]):
            has_replaced, kept, *start = record
            self.tokens, self.has_replaced = start + self.tokens[len(self.tokens) - kept :], bool(has_replaced)
        self._records_read = len(history.output_ids)

    def write(self, token: DrawnToken, way: list[int], has_replaced: bool) -> None:
        if way == self.tokens and has_replaced == self.has_replaced:
            return
        pairs = enumerate(zip(reversed(way), reversed(self.tokens), strict=False))
        kept = next((count for count, (new, old) in pairs if new != old), min(len(way), len(self.tokens)))
        keep_unchecked(token, [int(has_replaced), kept, *way[: len(way) - kept]])
