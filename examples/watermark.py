"""A green-list watermark, whose key only the operator knows.

The key and the last token pick a "green" quarter of the vocabulary, and green tokens get a small boost. Whoever has the
key can count them afterwards, with no model. To mark everything that a server writes:

    logitsmith serve MODEL --processor 'examples/watermark.py:Watermark?always&key=env:WATERMARK_KEY'
"""

import hashlib
import itertools
import math
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel, Field, SecretStr

from logitsmith import LLM, DenseProcessor, DenseRow, SamplingParams

GREEN_SHARE = 0.25


class Watermark(DenseProcessor):
    """Boosts a keyed random quarter of the vocabulary, chosen anew after each token."""

    name = "watermark"

    class Settings(BaseModel):
        key: SecretStr = Field(min_length=1)
        strength: float = Field(2.0, gt=0, le=100)

    @classmethod
    def green_list(cls, previous: int, size: int) -> np.ndarray:
        """Whether each of the first `size` tokens is green. A longer list begins with the shorter."""
        seed = cls.settings.key.get_secret_value().encode() + previous.to_bytes(4, "little")
        return np.frombuffer(hashlib.shake_128(seed).digest(size), np.uint8) < 256 * GREEN_SHARE

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for values, (_, history) in zip(logits, rows, strict=True):
            if history.output_ids:  # the first token is unmarked, so that detection needs no prompt
                green = torch.from_numpy(cls.green_list(history.output_ids[-1], len(values)))
                values.add_(green.to(values), alpha=cls.settings.strength)

    @classmethod
    def z_score(cls, token_ids: Sequence[int]) -> float:
        """By how many standard deviations the green tokens outnumber chance. Unmarked text seldom passes 4."""
        pairs = set(itertools.pairwise(token_ids))  # a repeated pair is no new evidence
        green = sum(bool(cls.green_list(previous, token + 1)[token]) for previous, token in pairs)
        return (green - GREEN_SHARE * len(pairs)) / math.sqrt(max(len(pairs), 1) * GREEN_SHARE * (1 - GREEN_SHARE))


if __name__ == "__main__":
    keyed = Watermark.configure(key=secrets.token_hex(16))
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", processors=[keyed])
    story = [{"role": "user", "content": "Write a story about a lighthouse keeper."}]
    plain = SamplingParams(max_tokens=96, min_tokens=96, temperature=0.8, seed=1)
    requests = {"plain": plain, "marked": plain.replace(processors={"watermark": {}})}
    for label, result in zip(requests, llm.chat([story, story], list(requests.values())), strict=True):
        choice = result.choices[0]
        print(f"{label}: z = {keyed.z_score(choice.token_ids):.1f}\n  {choice.text!r}")
