"""Tokens a second through the whole model: the embedded engine beside transformers' `generate()`.

python -m benchmarks.end_to_end [--rounds 3] [--dtype float32]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

from benchmarks.common import TOP_P, parser_with, print_table, varied_prompts
from logitsmith import LLM, SamplingParams
from logitsmith.bench.rows import MODEL

BASELINE = "transformers greedy"
FULL = TOP_P | {"min_p": 0.02, "logit_bias": dict.fromkeys(range(100, 200), -1.0), "logprobs": 5}
FULL |= {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2, "stats": True}


def engine_runs(args: argparse.Namespace, prompts: list[str]) -> dict[str, Callable[[int], int]]:
    llm = LLM(args.model, dtype=args.dtype, device=args.device, max_batch_size=len(prompts), prefix_cache=False)

    def run(settings: dict, tokens: int) -> int:
        results = llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, **settings))
        return sum(len(result.choices[0].token_ids) for result in results)

    return {
        "logitsmith greedy": lambda tokens: run({"temperature": 0}, tokens),
        "logitsmith top-p": lambda tokens: run(TOP_P, tokens),
        "logitsmith full + stats": lambda tokens: run(FULL, tokens),
    }


def transformers_runs(args: argparse.Namespace, prompts: list[str]) -> dict[str, Callable[[int], int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    model.generation_config.eos_token_id = None  # a fixed length, without the cost of masking EOS

    def run(settings: dict, tokens: int) -> int:
        inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(args.device)
        output = model.generate(**inputs, max_new_tokens=tokens, **settings)[:, inputs.input_ids.shape[1] :]
        tokenizer.batch_decode(output)
        return output.numel()

    return {
        BASELINE: lambda tokens: run({"do_sample": False}, tokens),
        "transformers top-p": lambda tokens: run({"do_sample": True, "top_k": 0, **TOP_P}, tokens),
    }


def median_speeds(runs: dict[str, Callable[[int], int]], tokens: int, rounds: int) -> dict[str, float]:
    """The runs take turns, so that a change in the machine's load falls on all of them."""
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run(2)
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            speeds[name].append(run(tokens) / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in speeds.items()}


def print_speeds(title: str, speeds: dict[str, float], baseline: str) -> None:
    rows = ([name, f"{speed:.0f}", f"{speed / speeds[baseline]:.2f}"] for name, speed in speeds.items())
    print_table(title, ["Run", "Tokens/s", f"Times {baseline}"], rows)


def main() -> None:
    args = parser_with(
        __doc__, model=MODEL, dtype="float32", device="cpu", requests=32, tokens=48, rounds=3
    ).parse_args()
    transformers.logging.disable_progress_bar()
    prompts = varied_prompts(args.requests)
    speeds = median_speeds(transformers_runs(args, prompts) | engine_runs(args, prompts), args.tokens, args.rounds)

    print(f"{args.model}, {args.dtype} on {args.device}, {torch.get_num_threads()} threads")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print_speeds(f"{args.requests} requests of {args.tokens} tokens, median of {args.rounds} rounds", speeds, BASELINE)


if __name__ == "__main__":
    main()
