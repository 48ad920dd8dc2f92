"""SmolLM2 from a GGUF file alone."""

import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from transformers import AutoTokenizer

from logitsmith import Sampler, SamplingParams
from logitsmith.hosts.llama_cpp import Llama
from tests import manual
from tests_hosts.expected import MODEL
from tests_hosts.llama_cpp.gguf_files import convert
from tests_hosts.llama_cpp.test_tiny_model import OPTIONS


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = convert(MODEL, tmp_path_factory.mktemp("gguf") / "smollm2.gguf")
    yield path
    path.unlink()  # half a gigabyte


def test_the_manuals_page_runs(path, capsys):
    code = "\n".join(manual.blocks("docs/llama-cpp.md")).replace('"smollm2.gguf"', f"{str(path)!r}, n_threads_batch=1")
    exec(code, {})
    answer, entropies, story = capsys.readouterr().out.splitlines()
    assert answer == "The capital of France is Paris" and entropies.count(",") == 6
    assert story.startswith(" ") and story == story.lower()


def test_every_token_has_the_bytes_that_its_own_tokenizer_gives_it(path):
    ours = Llama(path, **OPTIONS)._our_sampler.vocabulary
    theirs = Sampler(ours.size, tokenizer=AutoTokenizer.from_pretrained(MODEL)).vocabulary
    assert list(ours.token_bytes) == list(theirs.token_bytes) and max(map(len, ours.token_bytes)) > 64
    assert ours.special_token_ids == theirs.special_token_ids


def test_prompt_lookup_changes_no_token(path):
    prompt = "The ferry to Skarn leaves from the north pier at ten past seven. Again: The ferry to"
    params, results = SamplingParams(seed=1, top_p=0.9, temperature=0.5, max_tokens=16), []
    for draft_model in (None, LlamaPromptLookupDecoding(num_pred_tokens=3)):
        llama = Llama(path, draft_model=draft_model, **OPTIONS)
        llama(prompt, sampling_params=params)
        results.append(llama.last_result)
    assert results[0] == results[1] and results[0].choices[0].text.startswith(" Skarn leaves from")
