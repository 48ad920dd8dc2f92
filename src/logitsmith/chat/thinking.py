"""The markers around a model's thinking."""

from dataclasses import dataclass, replace
from typing import Any

from logitsmith.chat.tags import tags_of
from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import once_per_vocabulary, spelled
from logitsmith.params import SamplingParams
from logitsmith.processors.thinking.markers import Marker, MarkerConfig, Markers, token_ids

REASONING_FIELDS = ("reasoning_content", "thinking")  # transformers' names, in a tokenizer's `response_template`


@dataclass(frozen=True, slots=True)
class Thinking:
    start: str
    ends: tuple[str, ...]
    headers: tuple[str, ...] = ()  # that may stand before the text after it; the first is the answer's

    def without_end(self, trigger: str) -> "Thinking":
        """A request may count the start of a call among the ends, so that no thinking budget fires inside it."""
        return replace(self, ends=tuple(end for end in self.ends if end != trigger) or self.ends)

    def is_left_open(self, prompt_ids: list[int], vocabulary: Vocabulary) -> bool:
        markers = Markers(MarkerConfig(start=self.start, ends=self.ends), vocabulary)
        return markers.after_prompt(prompt_ids)[0].inside


_USUAL = Thinking("<think>", ("</think>",))
_KNOWN = (
    _USUAL,
    Thinking("[THINK]", ("[/THINK]",)),  # Mistral
    Thinking("<|channel>thought", ("<channel|>",)),  # Gemma
    Thinking("<seed:think>", ("</seed:think>",)),
    Thinking("<|START_THINKING|>", ("<|END_THINKING|>",)),  # Cohere
    Thinking(  # gpt-oss
        "<|channel|>analysis<|message|>",
        ("<|end|><|start|>assistant",),
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>commentary",
            "<|end|><|start|>assistant",
        ),
    ),
)


@once_per_vocabulary
def thinking_of(vocabulary: Vocabulary) -> Thinking | None:
    """The model's own markers: those that its template writes, or its tokenizer declares or has a token for."""
    template = str(getattr(vocabulary.tokenizer, "chat_template", ""))
    written = next((known for known in _KNOWN if known.start in template), None)
    as_token = next((known for known in _KNOWN if known.start in tags_of(vocabulary).ids), None)
    return written or _declared(getattr(vocabulary.tokenizer, "response_template", None)) or as_token


def thinking_for(params: SamplingParams, vocabulary: Vocabulary, *, is_expected: bool) -> Thinking | None:
    """A request's own markers win. A model that shows no sign of thinking has none, unless the request does."""
    own = thinking_of(vocabulary)
    if params.thinking_start or params.thinking_end:
        usual = own or _USUAL
        start = _spelled(params.thinking_start or usual.start, vocabulary, "thinking_start")
        ends = [_spelled(end, vocabulary, "thinking_end") for end in params.thinking_end or usual.ends]
        return Thinking(start, tuple(ends), usual.headers)
    is_controlled = params.thinking_token_budget is not None or params.after_thinking is not None
    return own or (_USUAL if is_expected or is_controlled or params.structured_outputs_after_thinking else None)


def _declared(response_template: Any) -> Thinking | None:
    fields = response_template.get("fields", {}) if isinstance(response_template, dict) else {}
    for field in (fields[name] for name in REASONING_FIELDS if name in fields):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return Thinking(field["open"].strip(), (field["close"].strip(),))
    return None


def _spelled(marker: Marker, vocabulary: Vocabulary, field: str) -> str:
    return marker if isinstance(marker, str) else spelled(vocabulary, token_ids(marker, vocabulary, field))
