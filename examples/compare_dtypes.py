"""Compare a model in bfloat16 with the same model in float32, token by token.

Two greedy runs part for good at their first near tie, and then say nothing more about each other. Golden-token
injection keeps the second run on the first one's tokens, so every position is compared on the same context.
"""

import math
from collections.abc import Iterator

from logitsmith import LLM, Choice, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Once upon a time", "The best way to learn a language is", "def fibonacci(n):", "In the year 1850,"]
THRESHOLD = 0.1  # a token whose probability differs by more than this is a real disagreement, and is not injected


def compare(reference: LLM, candidate: LLM, prompts: list[str], max_tokens: int) -> list[tuple[Choice, Choice]]:
    """For each prompt, the reference's greedy completion and the candidate's run along it."""
    greedy = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0)
    expected = [result.choices[0] for result in reference.generate(prompts, greedy)]
    following = [greedy.replace(processors={"golden_token_injector": golden(choice)}) for choice in expected]
    return list(zip(expected, (result.choices[0] for result in candidate.generate(prompts, following)), strict=True))


def golden(choice: Choice) -> dict:
    logprobs = [detail.logprob for detail in choice.details]
    return {"expected_token_ids": choice.token_ids, "expected_logprobs": logprobs, "error_threshold": THRESHOLD}


def findings(expected: Choice, actual: Choice, decode) -> Iterator[str]:
    gaps = []
    for ours, theirs in zip(actual.details, expected.details, strict=False):
        if note := ours.notes.get("golden_token_injector"):
            place, wanted = f"position {note['position']}", repr(decode(note["expected_token_id"]))
            if note["event"] == "left":
                yield f"{place}: left the reference with {decode(ours.token_id)!r} for {wanted}"
                break
            rival = repr(decode(note["likeliest_token_id"]))
            chances = f"{note['probability']:.3f} here, {note['expected_probability']:.3f} in the reference"
            yield f"{place}: injected {wanted} over {rival} ({chances})"
        gaps.append(abs(math.exp(ours.logprob) - math.exp(theirs.logprob)))  # logprobs stay the model's own
    yield f"{len(gaps)} tokens compared; the largest gap in probability is {max(gaps, default=0):.4f}"


if __name__ == "__main__":
    reference, candidate = LLM(MODEL, dtype="float32"), LLM(MODEL, dtype="bfloat16")
    for prompt, pair in zip(PROMPTS, compare(reference, candidate, PROMPTS, max_tokens=48), strict=True):
        print(repr(prompt), *findings(*pair, reference.tokenizer.decode), sep="\n  ")
