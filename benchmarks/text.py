"""What grammars, thinking control and banned phrases cost: for each step, and through the whole model.

python -m benchmarks.text [--only step]
"""

import itertools
import json
import random
import statistics
import time

import llguidance
import llguidance.hf
import torch
import transformers

from benchmarks.common import TOP_P, TOPICS, ms, parser_with, print_table
from logitsmith import LLM, Sampler, SamplingParams
from logitsmith.bench.rows import MODEL, real_rows
from logitsmith.bench.timing import FLOOR, Contender, side_by_side

BATCH, HISTORIES, ROUNDS = 64, (300, 10_000), 31
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "note": {"type": "string"}}
PEOPLE = {"type": "array", "items": {"type": "object", "properties": PERSON, "required": list(PERSON)}}
RECORD = {"name": "Ada King", "age": 36, "note": "She wrote that the engine might compose elaborate pieces of music."}


def phrase_list(tokenizer, seed: int, spared: str = "") -> list[str]:
    """1,000 phrases, none of them in `spared`: half are common words, and half are pairs of words."""
    pieces = tokenizer.batch_decode([[token] for token in range(8000)])
    words = [piece.strip() for piece in pieces if piece.startswith(" ") and len(piece) > 4 and piece[1:].isalpha()]
    words, chance = [word for word in words if word.casefold() not in spared.casefold()], random.Random(seed)
    return chance.sample(words, 500) + [" ".join(chance.sample(words, 2)) for _ in range(500)]


def follower(tokenizer, fields: dict, document: list[int], history: int) -> Contender:
    """Steps whose rows each go on through the document from a place of their own, led by a large logit."""
    sampler = Sampler(len(tokenizer), eos_token_ids=[tokenizer.eos_token_id], tokenizer=tokenizer)
    params, rows, places = SamplingParams(**TOP_P, **fields), list(range(BATCH)), itertools.count(history)
    for row in rows:
        sampler.add(row, params, prompt_ids=tokenizer.encode("<think>"), output_ids=document[: history + row])

    def step(logits: torch.Tensor) -> None:
        place = next(places)
        wanted = document[place : place + BATCH]
        logits.numpy()[rows, wanted] = 100
        if sampler.step(logits, rows).token_ids.tolist() != wanted:
            raise RuntimeError("a row has left the document")

    return step


def bare_masks(tokenizer, document: list[int], history: int) -> Contender:
    """The schema's masks for the same rows from llguidance alone, in this process and on one thread."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema(PEOPLE)
    start = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), grammar)
    matchers, places = [start.deep_copy() for _ in range(BATCH)], itertools.count(history - 1)
    for row, matcher in enumerate(matchers):
        matcher.consume_tokens(document[: history + row - 1])

    def step(logits: torch.Tensor) -> None:
        place = next(places)
        for matcher, token in zip(matchers, document[place : place + BATCH], strict=True):
            if not matcher.consume_token(token):
                raise RuntimeError(matcher.get_error())
            matcher.compute_bitmask()

    return step


def step_costs(tokenizer) -> None:
    document = tokenizer.encode(json.dumps([RECORD] * 400), verbose=False)
    phrases = phrase_list(tokenizer, 0, json.dumps(RECORD))
    workloads = {
        "top-p alone": {},
        "JSON schema": {"structured_outputs": {"json": PEOPLE}},
        "thinking budget": {"thinking_token_budget": 100_000},
        "1,000 banned phrases": {"banned_phrases": phrases, "banned_phrases_ignore_case": True},
    }
    contenders = {
        f"{name}, after {history:,} tokens": follower(tokenizer, fields, document, history)
        for name, fields in workloads.items()
        for history in HISTORIES
    }
    for history in HISTORIES:
        contenders[f"llguidance's masks alone, after {history:,} tokens"] = bare_masks(tokenizer, document, history)
    seconds = side_by_side(contenders, real_rows(BATCH, len(tokenizer)), rounds=ROUNDS)
    rows = ([name, ms(taken), f"{taken / seconds[FLOOR]:.1f}"] for name, taken in seconds.items())
    print_table(f"One step at {BATCH} x {len(tokenizer):,}", ["Workload", "ms", "x floor"], rows)


def end_to_end(tokenizer, tokens: int = 48, rounds: int = 5) -> None:
    """Each round has a new list of phrases, so its preparation is timed too."""
    llm, prompts = LLM(MODEL), [f"Write a story about {topic}." for topic in TOPICS]

    def run(phrases: list[str], count: int) -> float:
        banned = {"banned_phrases": phrases, "banned_phrases_ignore_case": True}
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(**TOP_P, **banned, max_tokens=count, ignore_eos=True, seed=0))
        return time.perf_counter() - start

    run(["warm up"], 2)
    times = [(run([], tokens), run(phrase_list(tokenizer, seed), tokens)) for seed in range(rounds)]
    plain, banned = map(statistics.median, zip(*times, strict=True))
    print(f"\n{len(prompts)} requests of {tokens} tokens through the model, median of {rounds} rounds")
    print(f"no phrases {plain:.2f} s, 1,000 banned phrases {banned:.2f} s: {banned / plain - 1:+.1%}")


def main() -> None:
    parts = {"step": step_costs, "end-to-end": end_to_end}
    parser = parser_with(__doc__)
    parser.add_argument("--only", choices=parts, help="default: both")
    chosen = parser.parse_args().only
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    print(f"{MODEL}, {torch.get_num_threads()} threads")
    for name in [chosen] if chosen else parts:
        parts[name](tokenizer)


if __name__ == "__main__":
    main()
