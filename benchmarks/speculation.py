"""What speculation and the prefix cache save in whole requests, beside transformers' prompt lookup.

python -m benchmarks.speculation [--rounds 3] [--dtype float32]
"""

import argparse
import itertools
import statistics
import time

import torch
import transformers

from benchmarks.common import TOP_P, TOPICS, chat_ids, median_seconds, parser_with, print_table, varied_prompts
from logitsmith import LLM, SamplingParams
from logitsmith.bench.rows import MODEL

TEXT = (
    "The harbour town wakes early. Before the sun is up, the fishermen carry there nets down to the boats, and the "
    "baker lights his oven. By seven the market is full of people who have come from the hills to sell cheese, honey "
    "and wool. Children run between the stalls on the way to school, and the old men sit by the fountain and argue "
    "about the wether. At noon the boats come back, and the whole street smells of salt and fresh bread."
)
CODE = """def summarise(rows):
    totals = {}
    for row in rows:
        name = row["name"].strip().lower()
        if not name:
            continue
        totals[name] = totals.get(name, 0) + row["amount"]
    ordered = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for name, total in ordered:
        print(f"{name:20} {total:10.2f}")
    return ordered
"""
EDIT_TEXT = f"Repeat this text with its spelling corrected.\n\n{TEXT}"
EDIT_CODE = f"Rename the function to `report`, and give the whole code.\n\n```python\n{CODE}```"
GREEDY = {"temperature": 0}


def speculation_row(
    args: argparse.Namespace, engines: dict[str, LLM], model, name, texts, settings, tokens
) -> list[str]:
    prompts = [chat_ids(engines["on"].tokenizer, text) for text in texts]
    params = [SamplingParams(max_tokens=tokens, seed=seed, **settings) for seed in range(len(prompts))]
    outputs = {}

    def ours(switch: str):
        def run(_: int) -> None:
            outputs[switch] = [result.choices[0].token_ids for result in engines[switch].generate(prompts, params)]

        return run

    def theirs(_: int) -> None:
        output = model.generate(torch.tensor(prompts), max_new_tokens=tokens, prompt_lookup_num_tokens=10)
        outputs["theirs"] = output[:, len(prompts[0]) :].tolist()

    runs = {switch: ours(switch) for switch in engines}
    if len(prompts) == 1 and settings is GREEDY:
        runs["theirs"] = theirs
    before = engines["on"]._engine.counts()
    seconds, after = median_seconds(runs, args.rounds), engines["on"]._engine.counts()
    speeds = {run: sum(map(len, outputs[run])) / seconds[run] for run in runs}
    drafts = after.draft_tokens - before.draft_tokens
    accepted = after.accepted_draft_tokens - before.accepted_draft_tokens
    return [
        name,
        f"{speeds['off']:.1f}",
        f"{speeds['on'] / speeds['off']:.2f}",
        f"{speeds['theirs'] / speeds['off']:.2f}" if "theirs" in runs else "",
        f"{accepted // args.rounds} of {drafts // args.rounds}",
        "yes" if all(output == outputs["off"] for output in outputs.values()) else "no",
    ]


def print_speculation(args: argparse.Namespace) -> None:
    options = {"dtype": args.dtype, "prefix_cache": False}
    engines = {"off": LLM(args.model, speculation=False, **options), "on": LLM(args.model, **options)}
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    for llm in engines.values():
        llm.generate("a", SamplingParams(max_tokens=2))
    story = [f"Write a story about {TOPICS[0]}."]
    workloads = [
        ("Editing a text, greedy", [EDIT_TEXT], GREEDY, 128),
        ("Editing code, greedy", [EDIT_CODE], GREEDY, 128),
        ("Editing a text, top-p", [EDIT_TEXT], TOP_P, 128),
        ("Free prose, greedy", story, GREEDY, 96),
        ("Free prose, top-p", story, TOP_P, 96),
        ("Free prose, batch 32, top-p", varied_prompts(32), TOP_P, 48),
        ("Editing, batch 32, top-p", [EDIT_TEXT, EDIT_CODE] * 16, TOP_P, 48),
    ]
    headings = ["Workload", "Tokens/s without", "Times that", "transformers' lookup", "Drafts accepted", "Same tokens"]
    rows = [speculation_row(args, engines, model, *workload) for workload in workloads]
    print_table(f"Speculation, with the prompt's time, median of {args.rounds} rounds", headings, rows)


def print_second_turn(args: argparse.Namespace) -> None:
    llm = LLM(args.model, dtype=args.dtype)
    question, salts = "Summarise this.\n\n" + "\n\n".join([TEXT, CODE] * 4 + [TEXT]), map(str, itertools.count())
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(args.rounds):
        first = {"prompt": chat_ids(llm.tokenizer, question), "cache_salt": next(salts)}
        reply = llm.generate(first, SamplingParams(max_tokens=48, **GREEDY))[0].choices[0].text
        prompt = chat_ids(llm.tokenizer, question, reply, "Thank you. Now say it in one sentence.")
        for is_cached in seconds:
            second = {"prompt": prompt, "cache_salt": first["cache_salt"] if is_cached else next(salts)}
            start = time.perf_counter()
            (result,) = llm.generate(second, SamplingParams(max_tokens=1))
            seconds[is_cached].append(time.perf_counter() - start)
    cold, cached = (statistics.median(values) for values in seconds.values())
    row = [str(len(prompt)), str(result.cached_tokens), f"{cold:.2f}", f"{cached:.2f}", f"{cached / cold:.3f}"]
    headings = ["Prompt tokens", "Cached", "Seconds without", "Seconds with", "Ratio"]
    print_table("The second turn of a chat, to its first token", headings, [row])


def main() -> None:
    args = parser_with(__doc__, model=MODEL, dtype="float32", rounds=3).parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"{args.model}, {args.dtype}, {torch.get_num_threads()} threads, transformers {transformers.__version__}")
    print_speculation(args)
    print_second_turn(args)


if __name__ == "__main__":
    main()
