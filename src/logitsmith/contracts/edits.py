"""The sparse changes that processors ask for."""

import math
import operator
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pydantic
from numpy.typing import NDArray

from logitsmith.kernels import bitmask
from logitsmith.params.controls import step_settings
from logitsmith.params.errors import from_validation_error

Ids = list[int] | NDArray[np.integer[Any]]
_Edit = TypeVar("_Edit")
ByRow = dict[int, list[tuple[str, _Edit]]]  # each edit comes after the name of the processor that asked for it

_FEW = 256  # up to this many ids, Python checks them faster than NumPy can start
_LARGEST = float(np.finfo(np.float32).max)
_WORDS = np.dtype(np.int32), np.dtype(np.uint32)
_BAN = array("f", [-math.inf])


class Edits:
    """Collects what a row's processors ask for; the sampler applies it all in its one pass over the row.

    Bans unite, allow-lists intersect and biases add. Wherever `token_ids` is taken it may be an id, a collection of
    ids, an integer array or tensor, or a boolean one with an item for each token of the vocabulary.
    """

    __slots__ = ("_forced", "_masks", "_preferred", "_row", "_settings", "_source", "_tokens", "_values", "_vocab_size")

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # Biases, as the kernels read them; a ban is a bias of minus infinity. All rows of a step append to these.
        self._tokens, self._values = array("i"), array("f")
        # The row and the processor that is editing it. Its name goes with what it asks for, to explain a failure.
        self._row, self._source = 0, ""
        self._masks: ByRow[bitmask.Mask] = defaultdict(list)
        self._forced: ByRow[int] = defaultdict(list)
        self._preferred: ByRow[int] = defaultdict(list)
        self._settings: ByRow[dict[str, Any]] = defaultdict(list)

    def ban(self, token_ids: Any) -> None:
        """Forbid these tokens."""
        ids = self._ids(token_ids)
        if isinstance(ids, list):
            self._tokens.fromlist(ids)
        else:
            self._tokens.frombytes(ids.tobytes())
        self._values += _BAN * len(ids)

    def bias(self, token_ids: Any, values: Any = None) -> None:
        """Add to logits: `bias({id: value})`, or `bias(ids, values)` with one value for all ids or one for each."""
        if values is None:
            if type(token_ids) is dict and self._took_plain(token_ids):
                return
            if not isinstance(token_ids, Mapping):
                raise TypeError("bias takes {id: value}, or ids and values")
            token_ids, values = [*token_ids], [*token_ids.values()]
        ids = self._ids(token_ids)
        self._values += _floats(values, len(ids))
        self._tokens += array("i", ids if isinstance(ids, list) else ids.tobytes())

    def _took_plain(self, biases: dict[Any, Any]) -> bool:
        """Append the commonest form, Python ints to finite floats, without the general route's copies."""
        for token_id, value in biases.items():
            plain = type(token_id) is int and type(value) is float
            if not (plain and 0 <= token_id < self._vocab_size and -_LARGEST <= value <= _LARGEST):
                return False
        self._tokens.fromlist([*biases])
        self._values.fromlist([*biases.values()])
        return True

    def allow(self, token_ids: Any) -> None:
        """Forbid every token but these."""
        mask = bitmask.from_ids(self._ids(token_ids), self._vocab_size)
        self._masks[self._row].append((self._source, mask))

    def allow_mask(self, mask: Any) -> None:
        """As `allow`, with the tokens packed in 32-bit words: bit `t % 32` of word `t // 32` allows token t."""
        words, count = _array(mask), bitmask.words(self._vocab_size)
        if words.dtype not in _WORDS or words.shape != (count,):
            raise ValueError(f"a bit mask must be {count} int32 words, got {words.dtype} of shape {words.shape}")
        if words.dtype != _WORDS[0] or not bitmask.is_frozen(words):  # the caller may fill it again for the next row
            words = words.astype(np.int32)
        self._masks[self._row].append((self._source, words))

    def force(self, token_id: int) -> None:
        """Make this the next token. If it is masked, or another token is forced, the request fails."""
        forced = self._source, self._id(token_id)
        self._forced[self._row].append(forced)

    def prefer(self, token_id: int) -> None:
        """As `force`, but do nothing if the token is masked or another is forced."""
        preferred = self._source, self._id(token_id)
        self._preferred[self._row].append(preferred)

    def set(self, **settings: Any) -> None:
        """Replace temperature and truncation parameters for this step. Of two processors, the later wins."""
        try:
            if given := step_settings(settings):
                self._settings[self._row].append((self._source, given))
        except pydantic.ValidationError as error:
            raise ValueError(f"edits.set: {from_validation_error(error)}") from None

    def _id(self, token_id: Any) -> int:
        if isinstance(token_id, bool) or not 0 <= (index := operator.index(token_id)) < self._vocab_size:
            raise ValueError(f"token id {token_id} is outside the vocabulary [0, {self._vocab_size})")
        return index

    def _ids(self, token_ids: Any) -> Ids:
        ids, size = token_ids, self._vocab_size
        if type(ids) is not list:
            if hasattr(ids, "shape"):
                return self._id_array(ids)
            ids = [ids] if isinstance(ids, int) else [*ids]
        if len(ids) > _FEW:
            return self._id_array(ids)
        for token_id in ids:
            if type(token_id) is not int or not 0 <= token_id < size:
                return self._id_array(ids) if len(ids) == size else [self._id(each) for each in ids]
        return ids

    def _id_array(self, token_ids: Any) -> Ids:
        ids = np.atleast_1d(_array(token_ids))
        if ids.dtype == np.bool_ and ids.shape == (self._vocab_size,):
            return np.flatnonzero(ids).astype(np.int32)
        if ids.size == 0:
            return []
        if ids.dtype.kind not in "iu" or ids.ndim != 1:
            raise TypeError(f"token ids must be integers in one dimension, got {ids.dtype} of shape {ids.shape}")
        self._id(ids.min())
        self._id(ids.max())
        return ids.astype(np.int32)


def _array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)


def _floats(values: Any, count: int) -> "array[float]":
    """`count` float32 values. Those too large stay at the largest finite magnitude, so that only -inf bans."""
    plain = [values] * count if count <= _FEW and type(values) in (float, int) else values
    if type(plain) is list and len(plain) == count <= _FEW:
        for value in plain:
            if type(value) not in (float, int) or not -_LARGEST <= value <= _LARGEST:
                break
        else:
            return array("f", plain)
    given = _array(values).astype(np.float64)
    if given.ndim and given.size != count:
        raise ValueError(f"got {count} token ids but {given.size} biases")
    if not (given < np.inf).all():
        raise ValueError("a bias must not be NaN or plus infinity")
    bounded = np.where(given == -np.inf, given, given.clip(-_LARGEST, _LARGEST)).astype(np.float32)
    return array("f", bounded.tobytes()) * (1 if given.ndim else count)
