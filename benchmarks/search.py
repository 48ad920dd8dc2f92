"""Search in the embedded engine: the tokens that it passes through the model, and its time beside its peers.

python -m benchmarks.search [--rounds 3] [--genlm PYTHON]

PYTHON is the interpreter of an environment that has genlm-control. Without it, that comparison is left out.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks.common import chat_ids, median_seconds, parser_with, print_table
from logitsmith import LLM, SamplingParams
from logitsmith.bench.rows import MODEL

QUESTION = "A farmer has 12 cows and buys 7 more. He then sells 5. How many are left? Explain each step."
PERSON = "Describe a made-up person as JSON, with a name, an age, a city and a hobby."
PERSON_REGEX = (
    r'\{"name": "[A-Z][a-z]+ [A-Z][a-z]+", "age": [1-9][0-9], "city": "[A-Z][a-z]+", "hobby": "[a-z]+( [a-z]+)?"\}'
)
SEARCHES = {
    "MH, blocks of 16, 4 moves": {"method": "mh", "block": 16},
    "SMC, alpha 4, 16 particles": {"method": "smc", "alpha": 4},
    "SMC, alpha 1, 16 particles": {"method": "smc"},
}


def print_model_tokens(llm: LLM) -> None:
    engine, rows = llm._engine, []
    for name, search in SEARCHES.items():
        prompt, before = chat_ids(llm.tokenizer, QUESTION), engine.counts().generated_tokens
        with mock.patch.object(engine.model, "logits", wraps=engine.model.logits) as passes:
            llm.generate(prompt, SamplingParams(search=search, max_tokens=64, seed=0))
        read = sum(len(call.args[0].token_ids) for call in passes.call_args_list)
        needed = len(prompt) + engine.counts().generated_tokens - before
        rows.append([name, str(needed), str(read), f"{read / needed:.2f}"])
    print_table("64 tokens of output", ["Search", "Prompt plus generated", "Through the model", "Ratio"], rows)


def beam_row(args: argparse.Namespace, llm: LLM, model, width: int) -> list[str]:
    prompt, outputs = chat_ids(llm.tokenizer, QUESTION), {}

    def ours(_: int) -> None:
        params = SamplingParams(search={"method": "beam", "width": width}, max_tokens=48)
        outputs["ours"] = llm.generate(prompt, params)[0].choices[0].token_ids

    def theirs(_: int) -> None:
        output = model.generate(torch.tensor([prompt]), num_beams=width, max_new_tokens=48)
        outputs["theirs"] = output[0, len(prompt) :].tolist()

    seconds = median_seconds({"theirs": theirs, "ours": ours}, args.rounds)
    return [f"Beams, width {width}", "transformers", *_times(seconds), f"same: {outputs['ours'] == outputs['theirs']}"]


def smc_row(args: argparse.Namespace, llm: LLM) -> list[str]:
    prompt, lengths = chat_ids(llm.tokenizer, PERSON), {"ours": [], "theirs": []}
    script = Path(__file__).parent / "peers" / "genlm_smc.py"
    command = [args.genlm, "-P", script, args.model, PERSON_REGEX, json.dumps(prompt)]
    params = SamplingParams(search={"method": "smc"}, structured_outputs={"regex": PERSON_REGEX}, max_tokens=64)

    def ours(seed: int) -> None:
        lengths["ours"].append(len(llm.generate(prompt, params.replace(seed=seed))[0].choices[0].token_ids))

    def theirs(_: int) -> None:
        print(16, 64, file=peer.stdin, flush=True)
        lengths["theirs"].append(int(peer.stdout.readline()) / 16)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        runs = {"theirs": theirs, "ours": ours}
        median_seconds(runs, 1)  # both load and compile
        seconds = median_seconds(runs, args.rounds)
    note = " and ".join(f"{statistics.fmean(lengths[name]):.0f}" for name in runs) + " tokens long"
    return ["SMC under a regex, 16 particles", "genlm-control", *_times(seconds), note]


def _times(seconds: dict[str, float]) -> list[str]:
    return [f"{seconds['theirs']:.1f}", f"{seconds['ours']:.1f}", f"{seconds['theirs'] / seconds['ours']:.2f}"]


def main() -> None:
    args = parser_with(__doc__, model=MODEL, rounds=3, genlm="").parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    llm = LLM(args.model, prefix_cache=False)  # or a round would find the last one's tokens
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    print(f"{args.model}, float32, {torch.get_num_threads()} threads, transformers {transformers.__version__}")
    print_model_tokens(llm)
    rows = [beam_row(args, llm, model, width) for width in (4, 16)]
    if args.genlm:
        rows.append(smc_row(args, llm))
    headings = ["Search", "Peer", "Its seconds", "Ours", "Times as fast", "Outputs"]
    print_table(f"Median of {args.rounds} rounds", headings, rows)


if __name__ == "__main__":
    main()
