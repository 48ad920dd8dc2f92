"""Numba's cache on disk, made to notice damage and to mend it."""

import hashlib
import logging
import pickle
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.serialize import dumps

logger = logging.getLogger("logitsmith")


def cache_for(function: Any) -> Any:
    try:
        return _CheckedCache(function)
    except RuntimeError as error:  # Numba found no folder that it can write to
        _warn_of_no_cache(error)
        return NullCache()


class _CheckedCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:  # as on a full disk
            _warn_of_no_cache(error)


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """A function's index file and data files. Whatever is damaged counts as missing, so it is compiled and saved again.

    Each data file holds a checksum, since Numba would run damaged machine code. It holds its key too: the index is
    written first, so a process that is killed can leave it naming a file of older code.
    """

    def load(self, key: Any) -> Any:
        try:
            if (stored := super().load(key)) is None:
                return None
            checksum, payload = stored
            if checksum != hashlib.sha256(payload).digest():
                raise ValueError("its checksum is wrong")
            identity, data = pickle.loads(payload)
        except Exception as error:  # a damaged pickle can raise anything
            logger.warning("logitsmith: the kernel cache in %s is damaged (%s); mending it", self._cache_path, error)
            return None
        return data if identity == self._identity(key) else None

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((self._identity(key), data))
        stored = hashlib.sha256(payload).digest(), payload
        try:
            super().save(key, stored)
        except Exception:  # the index cannot be read, or names a file that cannot be written
            self.flush()
            super().save(key, stored)

    def _identity(self, key: Any) -> tuple[Any, ...]:
        return key, self._source_stamp, self._version


def _warn_of_no_cache(error: Exception) -> None:
    logger.warning("logitsmith: cannot use the kernel cache (%s); set NUMBA_CACHE_DIR to a new folder", error)
