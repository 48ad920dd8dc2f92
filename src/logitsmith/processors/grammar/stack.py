"""A large stack for llguidance's compiler, which recurses once for each rule or `$ref` that leads on to another.

A stack overflow in native code ends the process, and a few thousand linked rules overflow an ordinary thread's.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

_MIB = 2**20
_CHARACTERS_PER_MIB = 256  # the densest nesting uses about a third of this room
_MOST_MIB = 1024  # enough for MAX_GRAMMAR_BYTES; it is address space, and only what is used becomes memory
_STARTING = threading.Lock()  # the size of new stacks is one setting for the whole process


def with_stack_for(source: str, work: Callable[[str], Result]) -> Result:
    """`work(source)`, on a thread whose stack grows with the source's length."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(source))
        except BaseException as error:  # a Rust panic is not an Exception
            outcome.set_exception(error)

    with _STARTING:
        usual = threading.stack_size(min(8 + len(source) // _CHARACTERS_PER_MIB, _MOST_MIB) * _MIB)
        try:
            threading.Thread(target=run, name="logitsmith-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()
