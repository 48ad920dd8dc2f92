"""Agent libraries on their defaults, against a server of a model that was trained to call tools."""

import json
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from huggingface_hub import snapshot_download

from tests.server.live import LiveServer

pytestmark = pytest.mark.clients

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Oslo?"
PERSON = "Extract the person: Ada is 36 years old, and is a pilot."


class Job(pydantic.BaseModel):
    title: Literal["pilot", "cook"]


class Person(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(ge=0)
    job: Job


class Weather(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


ADA = Person(name="Ada", age=36, job=Job(title="pilot"))


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees in {city}."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The clients set no temperature. So that the tests repeat, the model is made to recommend greedy decoding."""
    folder = tmp_path_factory.mktemp("model")
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja", "*.safetensors"])).iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    flags = ["--served-model-name", MODEL, "--max-model-len", 2048, "--generation-config"]
    with LiveServer(folder, folder / "log", *flags) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def test_openai_parses_parallel_calls_and_sends_their_results_back():
    import openai

    completions, tools = openai.OpenAI().chat.completions, [openai.pydantic_function_tool(Weather)]
    messages = [{"role": "user", "content": "What is the weather in Oslo and in Lima?"}]
    message = completions.parse(model=MODEL, messages=messages, tools=tools).choices[0].message
    assert [call.function.parsed_arguments.city for call in message.tool_calls] == ["Oslo", "Lima"]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
        for call in message.tool_calls
    ]
    answer = completions.create(model=MODEL, messages=[*messages, message, *results], tools=tools).choices[0]
    assert (answer.finish_reason, "17" in answer.message.content) == ("stop", True)


def test_openai_streams_a_call():
    import openai

    fields = {"messages": [{"role": "user", "content": QUESTION}], "tools": [openai.pydantic_function_tool(Weather)]}
    with openai.OpenAI().chat.completions.stream(model=MODEL, **fields) as stream:
        kinds = [event.type for event in stream]
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Oslo")
    assert kinds.count("tool_calls.function.arguments.delta") > 2


def test_instructor_extracts_whole_and_in_parts():
    import instructor
    import openai

    client = instructor.from_openai(openai.OpenAI())
    fields = {"model": MODEL, "response_model": Person, "messages": [{"role": "user", "content": PERSON}]}
    assert client.create(**fields).model_dump() == ADA.model_dump()
    parts = list(client.create_partial(**fields))
    assert (len(parts) > 2, parts[-1].model_dump()) == (True, ADA.model_dump())


def test_pydantic_ai_runs_a_tool_and_returns_a_typed_output():
    from pydantic_ai import Agent

    answer = Agent(f"openai-chat:{MODEL}", tools=[get_weather]).run_sync(QUESTION)
    assert "17" in answer.output
    assert Agent(f"openai-chat:{MODEL}", output_type=Person).run_sync(PERSON).output == ADA
    with Agent(f"openai-chat:{MODEL}", output_type=Person).run_stream_sync(PERSON) as streamed:
        assert streamed.get_output() == ADA


def test_langchain_binds_tools_and_structures_output():
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat, weather = ChatOpenAI(model=MODEL), tool(get_weather)
    first, *rest = chat.bind_tools([weather]).stream(QUESTION)
    message = sum(rest, first)
    assert [(call["name"], call["args"]) for call in message.tool_calls] == [("get_weather", {"city": "Oslo"})]
    assert "17" in chat.bind_tools([weather]).invoke([QUESTION, message, weather.invoke(message.tool_calls[0])]).text
    for options in ({}, {"method": "function_calling"}):
        assert chat.with_structured_output(Person, **options).invoke(PERSON) == ADA
