"""The engine's slow path against its fast one, on a model that can take either. Tokens a second of CPU time."""

import time
from unittest import mock

import torch
from common import parser_with, print_table, varied_prompts

from logitsmith import LLM, SamplingParams

LOADS = {"1 request": (1, 32), "8 requests": (8, 32), "32 requests": (32, 16)}  # and the tokens of each


def tokens_a_second(llm: LLM, requests: int, tokens: int) -> float:
    start = time.process_time()
    llm.generate(varied_prompts(requests), SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0))
    return requests * tokens / (time.process_time() - start)


def main() -> None:
    model = parser_with(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct").parse_args().model
    torch.set_num_threads(1)
    engines = {"Fast": LLM(model, prefix_cache=False)}
    with mock.patch("logitsmith.engine.model.loading.is_packed", return_value=False):
        engines["Slow"] = LLM(model, prefix_cache=False)
    rows = []
    for path, llm in engines.items():
        tokens_a_second(llm, 2, 2)  # the first call loads the sampler's kernels
        rows.append([path, *(f"{tokens_a_second(llm, *load):.0f}" for load in LOADS.values())])
    print_table(model, ["Path", *LOADS], rows)


if __name__ == "__main__":
    main()
