"""Best-of-n by confidence: sample several answers in one batch, and keep the one that the model was surest of.

Confidence here is low mean entropy over the answer's tokens. It needs no second model and no second pass, but it
measures how sure the model was, not whether it was right.

    python examples/best_of_n.py ["A question"]
"""

import sys

from logitsmith import LLM, Result, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In one sentence, why do plants need sunlight?"


def best_of_n(llm: LLM, question: str, *, n: int = 8, max_tokens: int = 48, seed: int | None = None) -> Result:
    """The answers, the most confident first."""
    search = {"method": "best_of", "samples": n, "score": "entropy"}
    params = SamplingParams(search=search, n=n, max_tokens=max_tokens, temperature=0.9, top_p=0.95, seed=seed)
    return llm.chat([{"role": "user", "content": question}], params)[0]


def main() -> None:
    choices = best_of_n(LLM(MODEL), " ".join(sys.argv[1:]) or QUESTION, seed=0).choices
    print("entropy  answer")
    for choice in choices:
        print(f"{choice.score:7.3f}  {choice.text!r}")
    print(f"\nBest of {len(choices)}: {choices[0].text!r}")


if __name__ == "__main__":
    main()
