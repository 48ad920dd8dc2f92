"""llama.cpp's own route for a completion, which SillyTavern's back end for llama.cpp uses."""

from logitsmith.engine import Delta
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.openai.replies import CompletionReply, Json


class LlamaCppRequest(CompletionRequest):
    default_max_tokens = None


class LlamaCppReply(CompletionReply):
    """OpenAI's reply, with the first choice also where llama.cpp's clients look for it."""

    def _envelope(self, kind: str, deltas: list[Delta]) -> Json:
        first = [delta for delta in deltas if self._index(delta) == 0]
        content, stop = "".join(delta.text for delta in first), any(delta.finish_reason for delta in first)
        return super()._envelope(kind, deltas) | {"content": content, "stop": stop}
