"""Hold a tiny random model of each of transformers' causal families to transformers, each in a process of its own.

PYTHONPATH=. python benchmarks/families.py                  # every family, on the path that the engine gives it
PYTHONPATH=. python benchmarks/families.py --packed olmo3   # would this one be right on the fast path?
"""

import argparse
import logging
import math
import multiprocessing
import resource
import signal
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from logitsmith.engine.model import families
from logitsmith.params.errors import one_line
from tests.engine.families import assert_equals_transformers, save_family
from tests.engine.tiny import random_prompts

MEMORY_BYTES = 3 * 2**30  # a size that the tiny config has missed must not take the machine's memory
SECONDS = 120
SLOW_PATHS = {math.inf: "slow path", 1: "slow path, without chunked prefill", 0: "slow path, without a cache"}


def agrees_with_itself(model: transformers.PreTrainedModel) -> bool:
    """Whether `generate` has the logits of one pass over its whole output. If not, nothing can equal both."""
    ids = torch.tensor(random_prompts(31))
    options = {"max_new_tokens": 10, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    whole = model(input_ids=output.sequences).logits[0, 30:-1]
    return torch.allclose(torch.cat(output.logits), whole, atol=2e-4)


def outcome(model_type: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = save_family(folder, model_type)
            is_consistent = agrees_with_itself(model)
        except Exception as error:
            return "no tiny model that transformers runs", one_line(error)
        try:
            serial = assert_equals_transformers(folder, model)._engine.model.serial
        except Exception as error:
            is_refused = isinstance(error, ValueError) and str(error).startswith("cannot ")
            different = (
                "DIFFERENT" if is_consistent else "different, as transformers' `generate` is from its own forward"
            )
            return "refused" if is_refused else different, one_line(error).replace(folder, model_type)
    return f"equal on the {SLOW_PATHS[serial.most_new_tokens] if serial else 'fast path'}", ""


def report(model_type: str, results: multiprocessing.SimpleQueue) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.alarm(SECONDS)
    results.put(outcome(model_type))


def isolated_outcome(model_type: str) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=report, args=(model_type, results))
    process.start()
    process.join()
    return ("out of time or memory", "") if results.empty() else results.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=[*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"])
    parser.add_argument(
        "--packed", action="store_true", help="try the fast path, whether or not they are listed for it"
    )
    arguments = parser.parse_args()
    if arguments.packed:
        families.PACKED_FAMILIES += tuple(arguments.model_types)
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    outcome("llama")  # the forks inherit its imports and the sampler's kernels
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types:
        kind, detail = isolated_outcome(model_type)
        counts[kind] += 1
        print(f"{model_type:28}{kind}  {detail[:200]}", flush=True)
    print(*(f"{count:4} {kind}" for kind, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()
