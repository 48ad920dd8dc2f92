"""llama-cpp-python, one request at a time, with llama.cpp's own samplers and with `sampling_params`."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp

from benchmarks.common import TOP_P, varied_prompts
from benchmarks.hosts import DRY, OURS, OWN, OWN_WITH_DRY, arguments, compare
from logitsmith import SamplingParams
from logitsmith.hosts.llama_cpp import Llama
from tests_hosts.llama_cpp.gguf_files import convert


def quantised(model: str, folder: Path) -> Path:
    """The model as Q8_0, since llama.cpp is seldom run in float32."""
    whole, path = convert(model, folder / "float32.gguf"), folder / "q8_0.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    llama_cpp.llama_backend_init()
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), settings):
        raise SystemExit("llama.cpp could not quantise the model")
    return path


def with_own_dry(llama: Llama) -> contextlib.AbstractContextManager[Any]:
    """`Llama` has no argument for llama.cpp's DRY, so this puts it in the place of the penalties, which are off."""
    params = SamplingParams(**DRY)
    dry = (params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_penalty_last_n)
    vocab = llama_cpp.llama_model_get_vocab(llama.model)

    def add_dry(chain: Any, **_: Any) -> None:
        stage = llama_cpp.llama_sampler_init_dry(vocab, llama.n_ctx(), *dry, None, 0)
        llama_cpp.llama_sampler_chain_add(chain.sampler, stage)

    return mock.patch.object(llama_cpp._internals.LlamaSampler, "add_penalties", add_dry)


def main() -> None:
    args = arguments(__doc__, requests=1, tokens=96, rounds=5)
    with tempfile.TemporaryDirectory() as folder:
        llama = Llama(quantised(args.model, Path(folder)), n_threads=1, n_threads_batch=1, verbose=False)

    def run(tokens: int, **options: Any) -> int:
        chats = [[{"role": "user", "content": text}] for text in varied_prompts(args.requests)]
        replies = [llama.create_chat_completion(chat, max_tokens=tokens, **options) for chat in chats]
        return sum(reply["usage"]["completion_tokens"] for reply in replies)

    def run_with_own_dry(tokens: int) -> int:
        with with_own_dry(llama):
            return runs[OWN](tokens)

    runs = {OWN: functools.partial(run, **TOP_P, top_k=0, min_p=0), OWN_WITH_DRY: run_with_own_dry}
    runs |= {name: functools.partial(run, sampling_params=SamplingParams(**fields)) for name, fields in OURS.items()}
    compare(f"llama-cpp-python {llama_cpp.__version__}", args, runs)


if __name__ == "__main__":
    main()
