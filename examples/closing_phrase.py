"""Make every answer that ends by itself end with a given phrase."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel, Field

from logitsmith import LLM, DenseProcessor, DenseRow, DrawnToken, Edits, History, SamplingParams, Vocabulary


class ClosingPhrase(DenseProcessor):
    """Gives the probability of EOS to the phrase's first token, then forces the rest of the phrase and EOS.

    The model may use that token for other things, so a record holds how many of the phrase's tokens have been said.
    """

    name = "closing_phrase"
    observes_raw = False

    class Config(BaseModel):
        phrase: str = Field(min_length=1, max_length=1024)

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> list[int]:
        phrase = vocabulary.encode(config.phrase)
        if not (phrase and vocabulary.eos_token_ids):
            raise ValueError("needs a phrase that the tokenizer can spell, and a model with an EOS token")
        return [*phrase, vocabulary.eos_token_ids[0]]

    def edit(self, history: History, edits: Edits) -> None:
        if said := history.last_record:
            edits.force(self.prepared[said])

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for row, (processor, history) in zip(logits, rows, strict=True):
            first, eos = processor.prepared[0], list(processor.vocabulary.eos_token_ids)
            if not history.last_record and row[first] > -torch.inf:
                ending = row[eos].logsumexp(0)
                if ending > row[first]:
                    processor.note("would end")
                row[first], row[eos] = torch.logaddexp(row[first], ending), -torch.inf

    def observe_token(self, history: History, token: DrawnToken) -> None:
        said = history.last_record or 0
        if said or (token.note == "would end" and token.token_id == self.prepared[0]):
            token.keep((said + 1) % len(self.prepared))


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[ClosingPhrase])
    params = SamplingParams(temperature=0, max_tokens=64, processors={"closing_phrase": {"phrase": " Ask me more!"}})
    result = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)[0]
    print(repr(result.choices[0].text))
