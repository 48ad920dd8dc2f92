"""Sampling masks in replies, and what they count toward."""

import asyncio
import json
import math

import numpy as np
import pytest

from logitsmith import SamplingParams, TokenDetail
from logitsmith.contracts.detail import packed_mask
from logitsmith.engine import Delta
from logitsmith.params.limits import MAX_REPLY_LOGPROBS
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.runtime.json_writer import Nested, encode, pieces
from logitsmith.server.runtime.memory import Memory
from logitsmith.server.runtime.stream import Stream
from tests.engine.tiny import VOCAB
from tests.server.replies import joined, only

MIB = 2**20
IDS = 2**18
MASK = packed_mask(range(IDS))  # one MiB


@pytest.mark.parametrize("route", ["complete", "chat"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_mask_is_the_support_of_the_processed_logprobs(server, route, stream):
    fields = {"top_p": 0.5, "max_tokens": 4, "ignore_eos": True, "seed": 1, "return_sampling_mask": True}
    fields |= {"logprobs_mode": "processed", "return_tokens_as_token_ids": True}
    fields |= {"logprobs": 100} if route == "complete" else {"logprobs": True, "top_logprobs": 100}
    reply = getattr(server, route)(stream=stream, **fields)
    choice = joined(reply)[0] if stream else only(reply)
    tops = choice["logprobs"].get("top_logprobs") or [
        {each["token"]: each["logprob"] for each in entry["top_logprobs"]} for entry in choice["logprobs"]["content"]
    ]
    supports = [sorted(int(name[9:]) for name, logprob in top.items() if math.exp(logprob)) for top in tops]
    assert choice["sampling_mask"] == supports and len(supports) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_truncation_a_mask_is_the_whole_vocabulary(server, stream):
    reply = server.complete(n=32, max_tokens=10, ignore_eos=True, return_sampling_mask=True, stream=stream)
    choices = joined(reply) if stream else reply["choices"]
    assert [choice["sampling_mask"] for choice in choices] == [[list(range(VOCAB))] * 10] * 32


def test_a_long_mask_is_written_in_short_pieces():
    masks = [np.arange(size, dtype=np.int32) for size in (0, 1, 2**12, 50_000)]
    written = list(pieces({"masks": Nested(iter(masks))}))
    assert json.loads("".join(written)) == {"masks": [mask.tolist() for mask in masks]}
    assert "".join(written) == encode({"masks": Nested(iter(masks))})
    assert max(map(len, written)) < 30_000


def open_stream(memory, *, streamed=False, **fields):
    account = memory.open(lambda error: stream.discard(error))
    params = SamplingParams(return_sampling_mask=True, **fields)
    stream = Stream(params, 1, account, lambda: None, streamed=streamed)
    return stream


def push(stream, count):
    for _ in range(count):
        stream.push(Delta(0, 0, token_ids=[0], details=[TokenDetail(0, sampling_mask=MASK)]))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("logprobs", "fit"), [(None, MAX_REPLY_LOGPROBS // IDS), (1, MAX_REPLY_LOGPROBS // IDS - 1)])
def test_masks_and_logprobs_share_the_replys_limit(streamed, logprobs, fit):
    stream = open_stream(Memory(768 * MIB), streamed=streamed, logprobs=logprobs)
    push(stream, fit)
    assert not stream.has_ended
    push(stream, 1)
    with pytest.raises(ApiError, match="33,554,432 entries; narrow the masks") as raised:
        stream.check()
    assert (raised.value.status, raised.value.param) == (422, "return_sampling_mask")


def test_masks_are_charged_until_written_and_the_largest_reply_gives_way():
    memory = Memory(32 * MIB)
    read, unread = open_stream(memory, streamed=True), open_stream(memory)

    async def keep_up():
        for _ in range(40):
            push(read, 1)
            await read.take(1)

    asyncio.run(keep_up())
    push(unread, 20)
    assert memory.used == pytest.approx(21 * MIB, abs=MIB / 2)
    push(unread, 12)
    with pytest.raises(ApiError, match="no memory left"):
        unread.check()
    assert not read.has_ended and memory.used < MIB
