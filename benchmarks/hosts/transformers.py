"""transformers' `generate()`, with its own sampler and with `decode`."""

import functools
from typing import Any

import transformers

from benchmarks.common import TOP_P, varied_prompts
from benchmarks.hosts import OURS, OWN, arguments, compare
from logitsmith import Sampler, SamplingParams
from logitsmith.hosts.transformers import decode


def main() -> None:
    args = arguments(__doc__)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    model.generation_config.eos_token_id = None  # a fixed length
    inputs = tokenizer(varied_prompts(args.requests), return_tensors="pt", padding=True)
    sampler = Sampler(model.config.vocab_size, tokenizer=tokenizer)

    def run(tokens: int, **options: Any) -> int:
        return model.generate(**inputs, max_new_tokens=tokens, **options)[:, inputs.input_ids.shape[1] :].numel()

    runs = {OWN: functools.partial(run, do_sample=True, top_k=0, **TOP_P)}
    for name, fields in OURS.items():
        params = SamplingParams(**fields)
        runs[name] = functools.partial(run, custom_generate=decode, sampling_params=params, sampler=sampler)
    compare(f"transformers {transformers.__version__}", args, runs)


if __name__ == "__main__":
    main()
