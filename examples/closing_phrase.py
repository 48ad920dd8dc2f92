"""Make every answer that ends by itself end with a given phrase."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel, Field

from logitsmith import LLM, DenseProcessor, DenseRow, Edits, History, SamplingParams, Vocabulary


class ClosingPhrase(DenseProcessor):
    """Gives the probability of EOS to the phrase's first token, then forces the rest of the phrase and EOS.

    The tokens alone must show whether the phrase has begun, so the model cannot use that first token for anything
    else. Open the phrase with a rare one.
    """

    name = "closing_phrase"

    class Config(BaseModel):
        phrase: str = Field(min_length=1, max_length=1024)

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> list[int]:
        phrase = vocabulary.encode(config.phrase)
        if not (phrase and vocabulary.eos_token_ids):
            raise ValueError("needs a phrase that the tokenizer can spell, and a model with an EOS token")
        return [*phrase, vocabulary.eos_token_ids[0]]

    def __init__(self) -> None:
        self.said = 0  # tokens of the phrase so far

    def accept(self, token_id: int) -> None:
        if self.said or token_id == self.prepared[0]:
            self.said = (self.said + 1) % len(self.prepared)

    def edit(self, history: History, edits: Edits) -> None:
        if self.said:
            edits.force(self.prepared[self.said])

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for row, (processor, _) in zip(logits, rows, strict=True):
            if not processor.said:
                eos = list(processor.vocabulary.eos_token_ids)
                ending = row[eos].logsumexp(0)
                row[eos] = -torch.inf
                row[processor.prepared[0]] = ending


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[ClosingPhrase])
    params = SamplingParams(temperature=0, max_tokens=64, processors={"closing_phrase": {"phrase": " ~ Ask me more!"}})
    result = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)[0]
    print(repr(result.choices[0].text))
