"""`finish_in_budget` with a real model: how many outputs are valid under a tight limit, and what a step costs.

python -m benchmarks.finish_in_budget
"""

import functools
import json
import statistics
import time
from typing import Any

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import chat_ids, ms, parser_with, print_table
from logitsmith import LLM, Sampler, SamplingParams
from logitsmith.contracts.history import common_length

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_of(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


TASKS = {
    "Describe a city in Portugal": record(name=TEXT, description=TEXT, population=INTEGER),
    "Give a recipe for soup": record(title=TEXT, ingredients=list_of(TEXT), minutes=INTEGER),
    "Review a film": record(review=TEXT, verdict={"enum": ["good", "bad"]}),
    "Invent a user": record(name=TEXT, email=TEXT | {"format": "email"}, joined=TEXT | {"format": "date"}),
    "List some planets": list_of(record(name=TEXT, moons=INTEGER)),
    "Outline an essay on bees": record(heading=TEXT, sections=list_of({"$ref": "#"})),
}


def params_for(schema: Any, max_tokens: int, is_on: bool, **fields: Any) -> SamplingParams:
    language = {"json": schema, "finish_in_budget": is_on}
    return SamplingParams(structured_outputs=language, max_tokens=max_tokens, seed=0, **fields)


def is_valid(text: str, schema: Any) -> bool:
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def validity(model: str, prompts: list[list[int]], max_tokens: int, choices: int) -> None:
    llm, rows, texts = LLM(model), [], {}
    for is_on in (False, True):
        params = [params_for(schema, max_tokens, is_on, n=choices) for schema in TASKS.values()]
        results = zip(llm.generate(prompts, params), TASKS.values(), strict=True)
        outputs = [(choice, schema) for result, schema in results for choice in result.choices]
        texts[is_on] = [choice.text if is_valid(choice.text, schema) else None for choice, schema in outputs]
        valid = sum(text is not None for text in texts[is_on])
        closed = sum(choice.stop_reason == "budget" for choice, _ in outputs)
        same = sum(text is not None and text == plain for text, plain in zip(texts[is_on], texts[False], strict=True))
        rows.append(["With" if is_on else "Without", f"{valid} of {len(outputs)}", str(closed), str(same)])
    print_table(f"Outputs at {max_tokens} tokens", ["", "Valid", "Closed", "Valid, and as without"], rows)


def timed_run(sampler: Sampler, params: SamplingParams, rows: int, logits_after: Any) -> list[tuple[int, float]]:
    """The token and the time of each step, for `rows` equal sequences."""
    for row in range(rows):
        sampler.add(row, params)
    steps: list[tuple[int, float]] = []
    while len(steps) < params.max_tokens:
        logits = logits_after(tuple(token for token, _ in steps)).repeat(rows, 1)
        began = time.perf_counter()
        step = sampler.step(logits, range(rows))
        steps.append((int(step.token_ids[0]), time.perf_counter() - began))
        assert not step.errors, step.errors
        if step.stopped or steps[-1][0] in sampler.vocabulary.eos_token_ids:
            break
    for row in range(rows):
        sampler.remove(row)
    return steps


def cached_logits(model: Any, prompt: list[int]) -> Any:
    """The model runs once for each output, so that later rounds time the sampler with nothing in between."""
    return functools.cache(lambda output: model(torch.tensor([[*prompt, *output]]), logits_to_keep=1).logits[0])


@torch.no_grad()
def cost(name: str, tokenizer: Any, prompts: list[list[int]], max_tokens: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sampler = Sampler(model.config.vocab_size, eos_token_ids=tokenizer.eos_token_id, tokenizer=tokenizer)
    sources, table = [cached_logits(model, prompt) for prompt in prompts], []
    for rows in (1, 1, 16):  # the first round only fills the caches
        without, far, near = [], [], []
        for schema, source in zip(TASKS.values(), sources, strict=True):
            plain, kept = (timed_run(sampler, params_for(schema, max_tokens, on), rows, source) for on in (False, True))
            same = common_length([token for token, _ in plain], [token for token, _ in kept])
            without += plain[:same]
            far += kept[:same]
            near += kept[same:]
        table.append([str(rows), *(ms(statistics.mean(took for _, took in each)) for each in (without, far, near))])
    print_table("A step, in ms", ["Rows", "Without", "With, before a token is replaced", "From then on"], table[1:])


def main() -> None:
    defaults = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "tokens": 48, "choices": 16}
    arguments = parser_with(__doc__, **defaults).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [chat_ids(tokenizer, f"{task}, as JSON.") for task in TASKS]
    validity(arguments.model, prompts, arguments.tokens, arguments.choices)
    cost(arguments.model, tokenizer, prompts, arguments.tokens)


if __name__ == "__main__":
    main()
