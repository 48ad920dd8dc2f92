"""Best-of-n by confidence: sample several answers in one batch, and keep the one that the model was surest of.

Confidence here is low mean entropy over the answer's tokens. It needs no second model and no second pass, but it
measures how sure the model was, not whether it was right.

    python examples/best_of_n.py ["A question"]
"""

import statistics
import sys

from logitsmith import LLM, Choice, Result, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In one sentence, why do plants need sunlight?"


def mean_entropy(choice: Choice) -> float:
    """In nats. An answer that failed ranks last."""
    return float("inf") if choice.error else statistics.fmean(detail.entropy for detail in choice.details)


def best_of_n(llm: LLM, question: str, *, n: int = 8, max_tokens: int = 48, seed: int | None = None) -> Result:
    """The answers, the most confident first."""
    params = SamplingParams(n=n, max_tokens=max_tokens, temperature=0.9, top_p=0.95, seed=seed, stats=True)
    (result,) = llm.chat([{"role": "user", "content": question}], params)
    result.choices.sort(key=mean_entropy)
    return result


def main() -> None:
    choices = best_of_n(LLM(MODEL), " ".join(sys.argv[1:]) or QUESTION, seed=0).choices
    print("entropy  answer")
    for choice in choices:
        print(f"{mean_entropy(choice):7.3f}  {choice.text!r}")
    print(f"\nBest of {len(choices)}: {choices[0].text!r}")


if __name__ == "__main__":
    main()
