"""The accounts of requests' memory, and the estimates that they are kept in."""

import json
import tracemalloc

import pytest

from logitsmith import SamplingParams
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.runtime import costs, transport
from logitsmith.server.runtime.memory import FREE_BYTES, Memory

MIB = 2**20


def test_large_requests_leave_room_for_smaller_ones():
    memory = Memory(80 * MIB)
    memory.open(print).take(reserved=40 * MIB)
    with pytest.raises(ApiError, match="no memory left") as raised:
        memory.open(print).take(reserved=25 * MIB)
    assert raised.value.status == 429
    memory.open(print).take(15 * MIB)
    assert memory.used == 55 * MIB - 2 * FREE_BYTES


def test_no_request_passes_the_limit_even_alone():
    memory = Memory(8 * MIB)
    with pytest.raises(ApiError, match=r"6\.0 MiB") as raised:
        memory.open(print).take(7 * MIB)
    assert raised.value.status == 413
    memory.open(print).take(MIB, reserved=100 * MIB)
    assert memory.used == 6 * MIB - FREE_BYTES


def test_a_small_request_is_always_taken():
    memory = Memory(8 * MIB)
    (large := memory.open(print)).grow(8 * MIB)
    (small := memory.open(print)).take(FREE_BYTES // 2)
    small.grow(FREE_BYTES // 2)
    large.close()
    assert memory.used == 0


def test_the_reply_furthest_past_its_reservation_is_evicted():
    memory, evicted = Memory(80 * MIB), []
    names = ("reserved", "unread", "growing")
    reserved, unread, growing = (memory.open(lambda _, name=name: evicted.append(name)) for name in names)
    reserved.take(reserved=45 * MIB)
    reserved.grow(45 * MIB)
    unread.grow(30 * MIB)
    assert not evicted
    growing.grow(10 * MIB)
    unread.grow(-MIB)  # its writer may still be at work
    assert (evicted, memory.used) == (["unread"], 55 * MIB - 2 * FREE_BYTES)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "\U0001f600" + "a" * 100_000},
        {"stop_token_ids": list(range(300, 20_300))},
        {"logit_bias": dict.fromkeys(range(20_000), 1)},
        {"metadata": [{"a": number} for number in range(20_000)]},
        {"metadata": [[]] * 40_000},
        {"extra_args": {"names": [f"{number:x}" for number in range(20_000)]}},
    ],
    ids=range(6),
)
def test_a_body_takes_no_more_than_it_is_charged(fields):
    body = bytearray(json.dumps({"prompt": "a"} | fields, separators=(",", ":"), ensure_ascii=False).encode())
    tracemalloc.start()
    try:
        given = transport.parse_object(body)
        kept = given, CompletionRequest.parse(given)
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert isinstance(kept[1].params, SamplingParams)
    assert size < len(body) + costs.parsed(bytes(body))
