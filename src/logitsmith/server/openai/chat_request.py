"""The body of a request to /v1/chat/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from logitsmith.chat import TURN_KEYS
from logitsmith.params.bulk import JsonObject
from logitsmith.params.errors import refusal
from logitsmith.server.openai.fields import Alias, alias_of
from logitsmith.server.openai.messages import Message, Tool, plain_messages
from logitsmith.server.openai.protocol import Body


class ChatRequest(Body):
    messages: SkipValidation[Annotated[list[Message], Field(min_length=1)]]
    logprobs: bool = Field(False, description="Report each token's logprob, and `top_logprobs` of the likeliest.")
    top_logprobs: Any = alias_of("logprobs")
    max_completion_tokens: Any = alias_of("max_tokens")
    chat_template_kwargs: JsonObject = Field({}, description="Variables for the chat template.")
    add_generation_prompt: bool | None = Field(None, description="Open the assistant's turn; true unless continuing.")
    continue_final_message: bool | None = Field(None, description="Go on with the last message instead.")
    tools: SkipValidation[list[Tool] | None] = Field(None, description="The functions that the model may call.")
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | JsonObject | None] = Field(
        None, description='Whether it may or must call any; `{"type": "function", "function": {"name": ...}}` for one.'
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one reply.")
    separate_reasoning: bool = Field(False, description="Put thinking in `reasoning_content`, apart from `content`.")
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def prompts(self) -> list[Any]:
        flags = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        prompt = {"messages": plain_messages(self.messages), "chat_template_kwargs": flags | self.chat_template_kwargs}
        return [prompt | {key: getattr(self, key) for key in TURN_KEYS if key in self.model_fields_set}]

    def _aliases(self) -> Iterator[Alias]:
        if not self.logprobs and self.top_logprobs not in (None, 0):
            raise refusal("top_logprobs", self.top_logprobs, "can be set only when logprobs is true")
        yield from (alias for alias in super()._aliases() if self.logprobs or alias[0] != "top_logprobs")
        if self.logprobs and self.top_logprobs is None:
            yield "logprobs", "logprobs", 0
