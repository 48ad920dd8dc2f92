"""Stop strings, for a host that tells us of tokens only."""

from collections.abc import Callable, Sequence
from typing import Any


def completes_a_stop_string(output: Sequence[int], params: Any, decode: Callable[[Sequence[int]], str]) -> bool:
    """Whether the last token does. `params` has `stop` and `min_tokens`, and may be ours or vLLM's."""
    if not params.stop or len(output) <= params.min_tokens:
        return False
    # A token holds a byte at least, and a tokenizer may strip a space from the first that it decodes.
    tail = output[-max(len(stop.encode()) for stop in params.stop) - 2 :]
    before, after = decode(tail[:-1]), decode(tail)
    return any(after.rfind(stop) > before.rfind(stop) for stop in params.stop)
