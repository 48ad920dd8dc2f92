"""Indexes and the like, which all the requests of a vocabulary share."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from logitsmith.contracts import Vocabulary


class PerVocabulary:
    """Lives as long as its vocabulary, so the cache of preparations charges it to none of the results that use it."""


_Shared = TypeVar("_Shared", bound=PerVocabulary)


def per_vocabulary(build: Callable[[Vocabulary], _Shared]) -> Callable[[Vocabulary], _Shared]:
    """Keep the first result. Threads that build one at the same time all get that one, so no copy goes uncounted."""
    results = weakref.WeakKeyDictionary[Vocabulary, _Shared]()

    @wraps(build)
    def shared(vocabulary: Vocabulary) -> _Shared:
        return results.get(vocabulary) or results.setdefault(vocabulary, build(vocabulary))

    return shared
