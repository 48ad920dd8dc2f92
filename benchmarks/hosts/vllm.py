"""vLLM's own sampler beside `Worker`, taking turns in one engine."""

import argparse
import functools
import importlib
from typing import Any

from benchmarks import vllm_end_to_end
from benchmarks.common import TOP_P, varied_prompts
from benchmarks.hosts import DRY, OURS, OWN, arguments, compare


def main() -> None:
    args = arguments(__doc__)
    llm = vllm_end_to_end.start(argparse.Namespace(**vars(args), dtype="float32", threads=1))

    def run(sampler: str, fields: dict[str, Any], tokens: int) -> int:
        with vllm_end_to_end.sampling_with(llm, sampler):
            return vllm_end_to_end.generated(llm, varied_prompts(args.requests), fields, tokens)

    runs = {OWN: functools.partial(run, vllm_end_to_end.STOCK, TOP_P)}
    for name, fields in zip(OURS, (TOP_P, TOP_P | {"extra_args": {"logitsmith": DRY}}), strict=True):
        runs[name] = functools.partial(run, vllm_end_to_end.OURS, fields)
    compare(f"vLLM {importlib.import_module('vllm').__version__}", args, runs)


if __name__ == "__main__":
    main()
