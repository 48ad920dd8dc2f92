"""mlx-lm's `batch_generate` with its own sampler, beside logitsmith's `generate`."""

import functools
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.sample_utils import make_sampler

from benchmarks.common import TOP_P, varied_prompts
from benchmarks.hosts import OURS, OWN, arguments, compare
from logitsmith import Sampler, SamplingParams
from logitsmith.hosts.mlx import generate


def main() -> None:
    args = arguments(__doc__, requests=2, tokens=12, rounds=5)
    model, tokenizer = mlx_lm.load(args.model)
    model.set_dtype(mx.float32)
    tokenizer.eos_token_ids = ()  # a fixed length
    prompts = [tokenizer.encode(text) for text in varied_prompts(args.requests)]
    sampler = Sampler(model.args.vocab_size, tokenizer=tokenizer)

    def run_own(tokens: int) -> int:
        own = make_sampler(TOP_P["temperature"], TOP_P["top_p"])
        reply = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=tokens, sampler=own, return_token_ids=True)
        return sum(map(len, reply.token_ids))

    def run_ours(fields: dict[str, Any], tokens: int) -> int:
        results = generate(model, tokenizer, prompts, SamplingParams(**fields, max_tokens=tokens), sampler=sampler)
        return sum(len(result.choices[0].token_ids) for result in results)

    runs = {name: functools.partial(run_ours, fields) for name, fields in OURS.items()}
    compare(f"mlx-lm {mlx_lm.__version__}", args, {OWN: run_own, **runs})


if __name__ == "__main__":
    main()
