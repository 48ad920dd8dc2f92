"""Steer an answer's length with a bias on EOS that grows with every token."""

from pydantic import BaseModel, Field

from logitsmith import LLM, Edits, History, Processor, SamplingParams


class LengthControl(Processor):
    """Adds `slope` to the logit of EOS for each output token past the first `start`. A negative one delays the end."""

    name = "length_control"

    class Config(BaseModel):
        start: int = Field(ge=0, le=1_000_000)
        slope: float = Field(0.5, ge=-100, le=100)

    def __init__(self) -> None:
        if not self.vocabulary.eos_token_ids:
            raise ValueError("needs a model with an EOS token")

    def edit(self, history: History, edits: Edits) -> None:
        if (excess := len(history.output_ids) - self.config.start) > 0:
            edits.bias(self.vocabulary.eos_token_ids, self.config.slope * excess)


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[LengthControl])
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    starts = [0, 20]
    params = [SamplingParams(temperature=0, processors={"length_control": {"start": n, "slope": 1.5}}) for n in starts]
    for start, result in zip(starts, llm.chat([question] * len(starts), params), strict=True):
        print(f"start {start}, {len(result.choices[0].token_ids)} tokens: {result.choices[0].text!r}")
