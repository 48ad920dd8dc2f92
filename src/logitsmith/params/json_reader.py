"""Parses long JSON piece by piece. One call of the parser holds the GIL to its end, which can take a second."""

from typing import Any

import numpy as np
import pydantic_core

from logitsmith.params import limits
from logitsmith.params.errors import InvalidRequest
from logitsmith.params.turns import give_way

PIECE_BYTES = 2**16
_MAX_DEPTH = 200  # as in pydantic's parser
_COLON = 255  # past any depth
_CLOSERS = {ord("["): b"]", ord("{"): b"}"}
_SPACE = b" \t\r\n"


def parse(body: bytes, *, allow_inf_nan: bool) -> Any:
    """As `pydantic_core.from_json`. Raises ValueError."""
    if len(body) <= PIECE_BYTES:
        return pydantic_core.from_json(body, allow_inf_nan=allow_inf_nan)
    return _Parser(body, allow_inf_nan).value(0, len(body), 1)


class _Parser:
    """Cuts a long list or object at its own commas. pydantic's parser still reads every member, and finds any fault."""

    def __init__(self, body: bytes, allow_inf_nan: bool) -> None:
        self._body, self._allow_inf_nan = body, allow_inf_nan
        self._separators = _separator_depths(body)

    def value(self, start: int, end: int, depth: int) -> Any:
        """The value between these offsets. Its own commas, if it has any, lie at `depth`."""
        first, last = self._without_space(start, end)
        if last - first <= PIECE_BYTES or _CLOSERS.get(self._body[first]) != self._body[last - 1 : last]:
            if last - first > PIECE_BYTES and self._body[first] in _CLOSERS:
                raise ValueError(f"the list or object at byte {first:,} does not end where it should")
            return self._parse(first, last)
        opener = self._body[first : first + 1]
        whole: Any = [] if opener == b"[" else {}
        add = whole.extend if opener == b"[" else whole.update
        at, last = self._without_space(first + 1, last - 1)
        while at < last:
            cut = self._cut(at, last, depth)
            members = self._members(opener, at, cut, depth)
            if not members or cut + 1 == last:
                raise ValueError(f"a value is missing near byte {cut:,}")
            add(members)
            at = cut + 1
        return whole

    def _cut(self, start: int, end: int, depth: int) -> int:
        """The end of the members that fit one piece, or else of the one member that does not."""
        if end - start <= PIECE_BYTES:
            return end
        if (cut := self._separators.rfind(depth, start, start + PIECE_BYTES)) < 0:
            cut = self._separators.find(depth, start, end)
        return end if cut < 0 else cut

    def _members(self, opener: bytes, start: int, end: int, depth: int) -> Any:
        if end - start <= PIECE_BYTES:
            return self._parse(start, end, opener, _CLOSERS[opener[0]])
        if opener == b"[":
            return [self.value(start, end, depth + 1)]
        if (colon := self._separators.find(_COLON, start, end)) < 0:
            raise ValueError(f"expected `:` after byte {start:,}")
        (key,) = self._parse(start, colon, b"{", b":0}")
        return {key: self.value(colon + 1, end, depth + 1)}

    def _parse(self, start: int, end: int, before: bytes = b"", after: bytes = b"") -> Any:
        give_way()
        try:
            return pydantic_core.from_json(before + self._body[start:end] + after, allow_inf_nan=self._allow_inf_nan)
        except ValueError as error:
            raise ValueError(f"{error}, counted from byte {start - len(before):,}") from None

    def _without_space(self, start: int, end: int) -> tuple[int, int]:
        while start < end and self._body[start] in _SPACE:
            piece = self._body[start : min(start + PIECE_BYTES, end)]
            start += len(piece) - len(piece.lstrip(_SPACE))
        while start < end and self._body[end - 1] in _SPACE:
            piece = self._body[max(end - PIECE_BYTES, start) : end]
            end -= len(piece) - len(piece.rstrip(_SPACE))
        return start, end


def _separator_depths(body: bytes) -> bytearray:
    """For each byte outside strings: its depth if it is a comma, and `_COLON` if it is a colon. Otherwise 0."""
    marks, depth, containers, in_string, escaped = bytearray(), 0, 0, False, False
    for start in range(0, len(body), PIECE_BYTES):
        give_way()
        piece = body[start : start + PIECE_BYTES]
        piece = (b"_" + piece[1:] if escaped else piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        codes = np.frombuffer(piece, np.uint8)
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        codes = np.where(quoted, 0, codes)
        opens, closes = ((codes == ord(square)) | (codes == ord(curly)) for square, curly in ("[{", "]}"))
        depths = depth + np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32)
        containers += int(np.count_nonzero(opens))
        if containers > limits.MAX_BODY_CONTAINERS:
            raise InvalidRequest(f"the body must hold at most {limits.MAX_BODY_CONTAINERS:,} lists and objects")
        if depths.max() > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if depths.min() < 0:
            raise ValueError(f"the bracket at byte {start + int(np.argmax(depths < 0)):,} closes nothing")
        marks += (np.where(codes == ord(","), depths, 0) + (codes == ord(":")) * _COLON).astype(np.uint8).tobytes()
        depth, in_string, escaped = int(depths[-1]), bool(quoted[-1]), piece.endswith(b"\\")
    return marks
