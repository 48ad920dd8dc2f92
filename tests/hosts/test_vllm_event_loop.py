"""A slow `prepare` leaves the event loop of vLLM's front end free, and a bad request is refused all the same."""

import asyncio
import sys
import threading
from types import SimpleNamespace

import pydantic
import pytest

from logitsmith import Processor
from tests.hosts.fake_vllm.api import VLLMValidationError

PATIENCE = 5  # seconds, which run out only in a test that fails


class Gated(Processor):
    """Its `prepare` ends only when the test opens the gate, which a blocked loop never lets it do."""

    name = "gated"

    class Config(pydantic.BaseModel):
        is_bad: bool = False

    @classmethod
    def prepare(cls, config, vocabulary):
        cls.calls.append(config)
        cls.began.set()
        if not cls.gate.wait(PATIENCE):
            cls.gate.set()  # or else each later request would wait as long
            raise ValueError("the loop was blocked")
        if config.is_bad:
            raise ValueError("as asked")


def gated(**config):
    return {"extra_args": {"gated": config}}


@pytest.fixture
def start_front_end(start_vllm):
    """Returns a function that sends one request to a stand-in for `AsyncLLM`, and that engine."""
    Gated.calls, Gated.began, Gated.gate = [], threading.Event(), threading.Event()

    def start(route):
        llm = start_vllm(route, "V2", {"processors": [Gated]})

        class AsyncLLM:
            vllm_config = llm.vllm_config

            async def add_request(self, request_id, prompt, params):
                return llm._checked(params)  # on the loop, as in vLLM

        sys.modules["vllm.v1.engine.async_llm"] = SimpleNamespace(AsyncLLM=AsyncLLM)  # it goes with the stand-in
        engine, vllm = AsyncLLM(), sys.modules["vllm"]

        def send(fields):
            return asyncio.create_task(engine.add_request("id", [1], vllm.SamplingParams(**fields)))

        return send, engine

    yield start
    Gated.gate.set()


async def in_preparation(send, fields):
    await send({})  # the first request of all shows us the engine
    request = send(fields)
    assert await asyncio.to_thread(Gated.began.wait, PATIENCE)
    return request


@pytest.mark.parametrize("route", ["Processors", "Worker"])
def test_other_requests_pass_one_that_is_being_prepared(start_front_end, route):
    send, _ = start_front_end(route)

    async def clients():
        slow = await in_preparation(send, gated())
        await send({})
        await send({"extra_args": {"logitsmith": {"dry_multiplier": 1}}})
        assert not slow.done()
        Gated.gate.set()
        assert (await slow).extra_args == {"gated": {}}

    asyncio.run(clients())


def test_a_late_failure_is_a_refusal_and_is_not_prepared_again_on_the_loop(start_front_end):
    send, _ = start_front_end("Processors")

    async def clients():
        slow = await in_preparation(send, gated(is_bad=True))
        Gated.gate.set()
        with pytest.raises(VLLMValidationError, match=r"gated: .*as asked"):
            await slow

    asyncio.run(clients())
    assert len(Gated.calls) == 1


def test_slow_requests_do_not_use_up_the_loops_threads(start_front_end):
    send, _ = start_front_end("Processors")

    async def clients():
        slow = [await in_preparation(send, gated()), *(send(gated()) for _ in range(40))]  # a loop has at most 32
        await send({"extra_args": {"logitsmith": {"top_n_sigma": 1}}})
        assert not any(each.done() for each in slow)
        Gated.gate.set()
        await asyncio.gather(*slow)

    asyncio.run(clients())


def test_a_client_that_leaves_does_not_end_anothers_wait(start_front_end):
    send, _ = start_front_end("Processors")

    async def clients():
        leaving, staying = await in_preparation(send, gated()), send(gated())
        leaving.cancel()
        await asyncio.wait([leaving])
        Gated.gate.set()
        assert leaving.cancelled() and (await staying).extra_args == {"gated": {}}

    asyncio.run(clients())


def test_parameters_that_are_changed_and_sent_again_are_checked_again(start_front_end):
    send, engine = start_front_end("Processors")
    params = sys.modules["vllm"].SamplingParams(extra_args={"logitsmith": {"top_n_sigma": 1}})

    async def client():
        await send({})
        await engine.add_request("id", [1], params=params)
        params.extra_args["logitsmith"]["top_n_sigma"] = "high"
        with pytest.raises(VLLMValidationError, match="top_n_sigma"):
            await engine.add_request("id", [1], params=params)

    asyncio.run(client())


def test_the_first_request_of_all_is_checked_too(start_front_end):
    send, _ = start_front_end("Processors")
    Gated.gate.set()

    async def client():
        with pytest.raises(VLLMValidationError, match="as asked"):
            await send(gated(is_bad=True))

    asyncio.run(client())
