"""Logits to time: a real model's, which are peaked, and flat ones, the worst case."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Write a Python function that merges two sorted lists.",
    "What should I see on a weekend in Lisbon?",
    "A train covers 180 km in 2 hours. How long does it take for 450 km? Show your work.",
    "Write a poem about the first snow.",
    "Give me a recipe for lentil soup.",
    "Why did the Western Roman Empire fall?",
)
_STEPS = 32
_HEAD = 1000  # a row's tail is all but this many of its largest logits


def real_rows(batch: int, vocab_size: int) -> torch.Tensor:
    """Rows that the model gave while it sampled, widened to `vocab_size` with values drawn from each one's tail."""
    source, generator = _model_rows(), torch.Generator().manual_seed(0)
    rows = source[torch.randperm(len(source), generator=generator)[:batch], :vocab_size]
    if (missing := vocab_size - rows.shape[1]) > 0:
        tails = rows.sort(descending=True).values[:, _HEAD:]
        picks = torch.randint(tails.shape[1], (len(rows), missing), generator=generator)
        rows = torch.cat([rows, tails.gather(1, picks)], 1)
    return rows[torch.arange(batch) % len(rows)]


def flat_rows(batch: int, vocab_size: int) -> torch.Tensor:
    return torch.randn(batch, vocab_size, generator=torch.Generator().manual_seed(0))


@cache
def _model_rows() -> torch.Tensor:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "logitsmith", "bench-rows-1.pt")
    try:
        rows: torch.Tensor = torch.load(path)
    except Exception:  # absent or damaged
        rows = _sample_answers()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(rows, path)
        except (OSError, RuntimeError):
            pass  # the cache only saves time
    return rows


def _sample_answers() -> torch.Tensor:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in _PROMPTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 0, "min_new_tokens": _STEPS, "max_new_tokens": _STEPS}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        output = model.generate(**inputs, **sampling, output_logits=True, return_dict_in_generate=True)
    return torch.cat(output.logits)
