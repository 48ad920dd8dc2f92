"""Keep an answer close to its source, by boosting the tokens that carry on a quotation from the prompt."""

from collections import defaultdict

from pydantic import BaseModel, Field

from logitsmith import LLM, Edits, History, Processor, SamplingParams


class PromptBoost(Processor):
    """Adds `boost` to each token that follows, somewhere in the prompt, the last `context` tokens of the output."""

    name = "prompt_boost"

    class Config(BaseModel):
        boost: float = Field(3.0, ge=-100, le=100)
        context: int = Field(1, ge=1, le=16)

    def __init__(self) -> None:
        prompt, context = list(self.prompt_ids), self.config.context
        self.followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for position in range(context, len(prompt)):
            if prompt[position] not in self.vocabulary.eos_token_ids:  # a chat's earlier turns end in EOS
                self.followers[tuple(prompt[position - context : position])].add(prompt[position])

    def edit(self, history: History, edits: Edits) -> None:
        recent = tuple(history.output_ids[-self.config.context :])
        edits.bias(self.followers.get(recent, ()), self.config.boost)


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[PromptBoost])
    source = "The ferry to Skarn leaves from the north pier at ten past seven, weather permitting."
    question = [{"role": "user", "content": f"{source} How do I get to Skarn?"}]
    boosts = [0, 5]
    params = [SamplingParams(temperature=0, max_tokens=30, processors={"prompt_boost": {"boost": b}}) for b in boosts]
    for boost, result in zip(boosts, llm.chat([question] * len(boosts), params), strict=True):
        print(f"boost {boost}: {result.choices[0].text!r}")
