"""Have the model own up, in set words, at the first token that it is unsure of."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel, Field

from logitsmith import LLM, DenseProcessor, DenseRow, Edits, History, SamplingParams, Vocabulary


class FallbackPhrase(DenseProcessor):
    """Says `phrase`, once, when the likeliest token's probability is under `threshold`.

    The tokens alone must show whether the phrase has begun, so until then the model cannot use the phrase's first token
    for anything else. Open the phrase with a rare one.
    """

    name = "fallback_phrase"

    class Config(BaseModel):
        phrase: str = Field(min_length=1, max_length=1024)
        threshold: float = Field(0.2, gt=0, le=1)

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> list[int]:
        if not (phrase := vocabulary.encode(config.phrase)):
            raise ValueError("needs a phrase that the tokenizer can spell")
        return phrase

    def __init__(self) -> None:
        self.said = 0  # tokens since the phrase began

    def accept(self, token_id: int) -> None:
        if self.said or token_id == self.prepared[0]:
            self.said += 1

    def edit(self, history: History, edits: Edits) -> None:
        if 0 < self.said < len(self.prepared):
            edits.force(self.prepared[self.said])

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        confidences = logits.softmax(-1).amax(-1).tolist()
        for row, (processor, _), confidence in zip(logits, rows, confidences, strict=True):
            first = processor.prepared[0]
            if processor.said or row[first] == -torch.inf:  # said already, or masked by another rule
                continue
            if confidence < processor.config.threshold:
                row[:], row[first] = -torch.inf, 0
            else:
                row[first] = -torch.inf


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[FallbackPhrase])
    phrase = "… I do not know."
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
