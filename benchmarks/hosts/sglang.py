"""One SGLang server on a CPU. Requests that do not opt in have SGLang's own sampler."""

import functools
import importlib.metadata
from typing import Any

import huggingface_hub

from benchmarks.common import TOP_P, varied_prompts
from benchmarks.hosts import OURS, OWN, arguments, compare
from tests_hosts.sglang.server import running
from tests_hosts.sglang.table import in_sglang


def main() -> None:
    args = arguments(__doc__)
    folder = huggingface_hub.snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with running(folder, {"LOGITSMITH_SGLANG": "1"}) as server:

        def run(params: dict[str, Any], tokens: int) -> int:
            params = params | {"max_new_tokens": tokens, "ignore_eos": True}
            replies = server.post("/generate", {"text": varied_prompts(args.requests), "sampling_params": params})
            return sum(len(reply["output_ids"]) for reply in replies.json())

        runs = {name: functools.partial(run, in_sglang(fields)) for name, fields in OURS.items()}
        compare(f"SGLang {importlib.metadata.version('sglang')}", args, {OWN: functools.partial(run, TOP_P), **runs})


if __name__ == "__main__":
    main()
