"""Clients whose requests cost as much time or memory as the limits allow, for `benchmarks.isolation`.

Each function is one round of a client. It is called again and again, with the round's number.
"""

import contextlib
import functools
import http.client
import json
import os
import random
import string
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.server_process import Client, encoded

VOCAB = 49_152  # SmolLM2's
COMPLETIONS = "/v1/completions"
LAMP = [18, 504, 1165, 17559, 3894, 253, 3091, 1420]  # `"The small lamp gives a warm light`


class Heavy:
    """Sends completions, and counts how they end."""

    def __init__(self, client: Client) -> None:
        self.outcomes: list[list[str]] = []  # for each request, how far it has come
        self._client = client

    def ask(self, body: bytes, path: str = COMPLETIONS) -> None:
        """Send a request, and read all of its reply."""
        self.outcomes.append(outcome := ["waiting"])
        try:
            with self.send(body, path) as connection, connection.getresponse() as response:
                outcome[0] = "being read"
                while response.read(2**20):
                    pass
                outcome[0] = str(response.status)
        except (OSError, http.client.HTTPException):
            outcome[0] = "cut off"

    def ask_together(self, bodies: list[bytes], path: str = COMPLETIONS) -> None:
        with ThreadPoolExecutor(len(bodies)) as pool:
            list(pool.map(lambda body: self.ask(body, path), bodies))

    def send(self, body: bytes, path: str = COMPLETIONS) -> contextlib.AbstractContextManager[Any]:
        return self._client.send(path, body)


def _body(**fields: Any) -> bytes:
    return encoded({"prompt": "Once upon a time", "max_tokens": 16, **fields})


def _words(count: int, length: int, seed: int) -> Iterator[str]:
    chance = random.Random(seed)
    return ("".join(chance.choices(string.ascii_lowercase, k=length)) for _ in range(count))


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"structured_outputs": {"json": schema}}


def stop_ids(heavy: Heavy, number: int) -> None:
    """4 prompts, n=256, 49,149 stop_token_ids"""
    heavy.ask(_body(prompt=list("abcd"), n=256, stop_token_ids=list(range(3, VOCAB))))


def unread(heavy: Heavy, number: int) -> None:
    """Streams with n=16, 256 tokens and logprobs=1024, never read"""
    body = _body(n=16, max_tokens=256, logprobs=1024, ignore_eos=True, stream=True)
    with contextlib.ExitStack() as connections:
        for _ in range(80):
            connections.enter_context(heavy.send(body))
            heavy.outcomes.append(["left unread"])
            time.sleep(0.1)
        threading.Event().wait()


def logprobs(heavy: Heavy, number: int) -> None:
    """n=256, max_tokens=128, logprobs=1024"""
    heavy.ask(_body(n=256, max_tokens=128, logprobs=1024, ignore_eos=True))


def abandoned(heavy: Heavy, number: int) -> None:
    """A schema of 29,000 optional properties every 5 s, from a client that hangs up"""
    letters = string.ascii_letters
    names = [first + second + third for first in letters for second in letters for third in letters]
    with heavy.send(_body(**_json({"type": "object", "properties": {name: {} for name in names[number:][:29_000]}}))):
        time.sleep(1)
    heavy.outcomes.append(["hung up"])
    time.sleep(4)


def hanging(heavy: Heavy, number: int) -> None:
    """Eight preparations that hang"""
    heavy.ask_together([_body(processors={"hang": {"number": 8 * number + at}}) for at in range(8)])


def bad_words(heavy: Heavy, number: int) -> None:
    """Six requests of 4,096 bad_words, 100 characters each"""
    heavy.ask_together([_body(bad_words=list(_words(4096, 100, 6 * number + at))) for at in range(6)])


def enums(heavy: Heavy, number: int) -> None:
    """Ever new enums of 20,000 values"""
    heavy.ask(_body(**_json({"enum": list(_words(20_000, 8, number))})))


def phrases(heavy: Heavy, number: int) -> None:
    """A schema, 30 one-word banned_phrases lists, the schema again"""
    heavy.ask(_body(**_json({"enum": list(_words(20_000, 8, -1))})))
    for word in _words(30, 6, number):
        heavy.ask(_body(banned_phrases=[word]))


def pattern(heavy: Heavy, number: int) -> None:
    """A string of up to 41 words and 250 characters, beside a neighbour with that schema"""
    schema = _json({"type": "string", "pattern": r"^(\S+\s+){0,40}\S+$", "maxLength": 250}) | {"max_tokens": 64}
    begun = {"processors": {"golden_token_injector": {"expected_token_ids": LAMP}}, "temperature": 0}
    heavy.ask_together([_body(**schema, **begun), _body(**schema)])


def ambiguous(heavy: Heavy, number: int) -> None:
    """The grammar text ::= text text | [a-z ]"""
    grammar = "root ::= text\ntext ::= text text | [a-z ]"
    heavy.ask(_body(structured_outputs={"grammar": grammar}, max_tokens=200, min_tokens=200))


def optional(heavy: Heavy, number: int) -> None:
    """An object with 499 optional properties"""
    properties = {f"p{at}": {"type": "integer"} for at in range(499)}
    heavy.ask(
        _body(**_json({"type": "object", "properties": properties, "additionalProperties": False}), max_tokens=64)
    )


def bodies(heavy: Heavy, number: int) -> None:
    """Bodies of up to 16 MiB: the longest lists of ids, many keys, many lists"""
    heavy.ask_together(_largest_bodies())


@functools.cache
def _largest_bodies() -> list[bytes]:
    """Made once: encoding them takes the client far longer than sending them."""
    ids = [at % VOCAB for at in range(2**21)]
    return [
        _body(allowed_token_ids=ids),
        _body(stop_token_ids=ids, min_tokens=8),
        _body(logit_bias=dict.fromkeys(range(2**20), 1)),
        _body(metadata=[[]] * 2**22),
        _body(bad_words_ids=[ids[at : at + 512] for at in range(4096)]),
    ]


def biases(heavy: Heavy, number: int) -> None:
    """1,024 choices, each with a bias for every token, penalties and DRY"""
    fields = {"logit_bias": dict.fromkeys(range(VOCAB), 0.5), "repetition_penalty": 1.1, "dry_multiplier": 0.8}
    heavy.ask(_body(prompt=[[at + 100] * 1000 for at in range(16)], n=64, max_tokens=4, **fields))


def echo(heavy: Heavy, number: int) -> None:
    """Prompts of 2,000 tokens, echoed with logprobs=1024 for n=4"""
    prompts = [list(range(start, start + 2000)) for start in range(100, 104)]
    heavy.ask(_body(prompt=prompts, n=4, echo=True, logprobs=1024, max_tokens=1))


def explain(heavy: Heavy, number: int) -> None:
    """Eight of the inspector's requests, with n=8"""
    body = _body(n=8, stream=True, top_p=0.9, min_p=0.01, typical_p=0.9)
    heavy.ask_together([body] * 8, "/inspector/completions")


CLIENTS: dict[str, Callable[[Heavy, int], None]] = {
    client.__name__: client
    for client in (
        *(stop_ids, unread, logprobs, abandoned, hanging, bad_words, enums, phrases, pattern, ambiguous, optional),
        *(bodies, biases, echo, explain),
    )
}


def main(address: str, seconds: str, *names: str) -> None:
    """Run these clients side by side, then print their outcomes. The process's exit is what hangs up on the server."""
    heavy = Heavy(Client(address))

    def repeat(client: Callable[[Heavy, int], None]) -> None:
        for number in range(2**31):
            client(heavy, number)
            time.sleep(0.05)

    for name in names:
        threading.Thread(target=repeat, args=[CLIENTS[name]], daemon=True).start()
    time.sleep(float(seconds))
    print(json.dumps(Counter(sorted(outcome for (outcome,) in heavy.outcomes))), flush=True)
    os._exit(0)  # an ordinary exit would wait for the pools' threads


if __name__ == "__main__":
    main(*sys.argv[1:])
