"""Have the model own up, in set words, at the first token that it is unsure of."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel, Field

from logitsmith import LLM, DenseProcessor, DenseRow, DrawnToken, Edits, History, SamplingParams, Vocabulary


class FallbackPhrase(DenseProcessor):
    """Says `phrase`, once, when the likeliest token's probability is under `threshold`.

    The tokens cannot show whether the model chose them, so a record holds how many of the phrase's have been said.
    """

    name = "fallback_phrase"
    observes_raw = False

    class Config(BaseModel):
        phrase: str = Field(min_length=1, max_length=1024)
        threshold: float = Field(0.2, gt=0, le=1)

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> list[int]:
        if not (phrase := vocabulary.encode(config.phrase)):
            raise ValueError("needs a phrase that the tokenizer can spell")
        return phrase

    def edit(self, history: History, edits: Edits) -> None:
        if 0 < (said := history.last_record or 0) < len(self.prepared):
            edits.force(self.prepared[said])

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        confidences = logits.softmax(-1).amax(-1).tolist()
        for row, (processor, history), confidence in zip(logits, rows, confidences, strict=True):
            first = processor.prepared[0]
            is_free = not history.last_record and row[first] > -torch.inf  # not said yet, nor masked by another rule
            if is_free and confidence < processor.config.threshold:
                row[:], row[first] = -torch.inf, 0
                processor.note("unsure")

    def observe_token(self, history: History, token: DrawnToken) -> None:
        said = history.last_record or 0
        if token.note == "unsure" or 0 < said < len(self.prepared):
            token.keep(said + 1)


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[FallbackPhrase])
    phrase = "... I do not know."
    params = SamplingParams(
        temperature=0,
        max_tokens=32,
        processors={"fallback_phrase": {"phrase": phrase}},
        stop=phrase,
        include_stop_str_in_output=True,
    )
    questions = ["What is the capital of France?", "Who won the Skarn regatta of 1911?"]
    for result in llm.chat([[{"role": "user", "content": question}] for question in questions], params):
        print(repr(result.choices[0].text))
