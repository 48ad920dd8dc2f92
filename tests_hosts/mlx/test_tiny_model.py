"""The tiny model in mlx-lm's single, batched and speculative loops, against the embedded engine."""

import shutil
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import gemma3_text, gpt2
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.hosts.mlx import LogitsAdapter, generate
from logitsmith.hosts.mlx.model import as_tensor
from logitsmith.telemetry import Telemetry, ValkeySink
from tests.hosts import parts
from tests.hosts.parts import EOS, PROCESSORS, VOCAB
from tests.hosts.request_table import LENGTH, REQUESTS
from tests_hosts import expected
from tests_hosts.expected import PROMPTS, check_log, comparable, logged

DOUBT = {"seed": 5, "top_p": 0.9, "processors": {"doubt": {}}}
LEFT_TO_MLX_LM = {"stop", "max_tokens", "ignore_eos"}


@pytest.fixture(scope="module")
def loaded(tiny):
    return mlx_lm.load(tiny)


@pytest.fixture(scope="module")
def draft_model(tiny, tmp_path_factory):
    """Near enough to the model that some of its drafts are accepted, and with wider logits."""
    model, folder = parts.tiny_model(), shutil.copytree(tiny, tmp_path_factory.mktemp("draft") / "model")
    with torch.no_grad():
        model.lm_head.weight += 0.04 * torch.randn_like(model.lm_head.weight)
    model.resize_token_embeddings(VOCAB + 7, mean_resizing=False)
    model.save_pretrained(folder)
    return mlx_lm.load(str(folder))[0]


@pytest.fixture(params=["single", "batched", "speculative"])
def path(request, draft_model):
    options = {"single": {"max_batch_size": 1}, "batched": {"max_batch_size": 5}}
    return options.get(request.param, {"draft_model": draft_model, "num_draft_tokens": 3})


@pytest.fixture
def logging_sampler(loaded, valkey):
    with Telemetry(ValkeySink(valkey.url)) as telemetry:
        sampler = Sampler(VOCAB, eos_token_ids=EOS, tokenizer=loaded[1], processors=PROCESSORS, telemetry=telemetry)
        yield sampler
    assert len(sampler) == 0


def test_the_table_of_requests_gives_what_it_gives_in_llm(loaded, llm, path):
    prompts, params = [each.prompt for each in REQUESTS], [each.params for each in REQUESTS]
    results = generate(*loaded, prompts, params, processors=PROCESSORS, **path)
    for request, result, reference in zip(REQUESTS, results, llm.generate(prompts, params), strict=True):
        assert comparable(result.choices[0]) == comparable(reference.choices[0]), request.name


def test_choices_text_and_given_output_are_as_in_llm(loaded, llm, path):
    prompts = ["some text", {"prompt": [1, 2], "output_ids": [5, 10]}, [3]]
    params = [SamplingParams(n=3, seed=1, max_tokens=6, frequency_penalty=1)] * 2 + [SamplingParams(max_tokens=0)]
    assert generate(*loaded, prompts, params, **path) == llm.generate(prompts, params)


def test_records_details_and_telemetry_are_the_targets(loaded, path, logging_sampler, valkey):
    fields = DOUBT | {"max_tokens": 24}
    params = [SamplingParams(**fields, stats=True, extra_args=logged(f"r{row}")) for row in range(len(PROMPTS))]
    for row, result in enumerate(generate(*loaded, PROMPTS, params, sampler=logging_sampler, **path)):
        (choice,) = result.choices
        assert (choice.token_ids, choice.telemetry_lost) == (expected.tokens(PROMPTS[row], fields), 0)
        log_z = expected.logits(PROMPTS[row], choice.token_ids).logsumexp(1).tolist()
        assert [detail.log_z for detail in choice.details] == pytest.approx(log_z, abs=1e-3)
        check_log(valkey, f"r{row}", PROMPTS[row], choice.token_ids)


def test_a_batch_takes_one_step_for_all_its_rows(loaded):
    with mock.patch.object(Sampler, "step", autospec=True, side_effect=Sampler.step) as step:
        generate(*loaded, [[1], [2], [3]], SamplingParams(max_tokens=4, ignore_eos=True))
    assert [call.args[1].shape for call in step.call_args_list] == [(3, VOCAB)] * 4


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_logits_are_not_copied(dtype):
    logits = mx.arange(24).reshape(2, 3, 4).astype(dtype)
    whole, last = as_tensor(logits), as_tensor(logits[1:, -1, :])
    assert whole.data_ptr() == np.frombuffer(memoryview(logits.view(mx.uint8)), np.uint8).ctypes.data
    assert last.data_ptr() == whole[1:, -1].data_ptr() and last.tolist() == [[20, 21, 22, 23]]


def test_mlxs_seed_repeats_a_run_whose_requests_have_none(loaded):
    runs = []
    for seed in (1, 1, 2):
        mx.random.seed(seed)
        runs.append(generate(*loaded, [1], SamplingParams(max_tokens=8)))
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"search": {"method": "beam"}}, {}, r"cannot run in mlx-lm.*\(in request 1\)"),
        ({"prompt_logprobs": 1}, {}, "not available in mlx-lm"),
        ({"processors": {"absent": {}}}, {}, "must name a registered processor"),
        ({}, {"sampler": make_sampler(0.5)}, "settings go in SamplingParams"),
        ({}, {"sampler": Sampler(VOCAB, eos_token_ids=EOS)}, "tokenizer=tokenizer"),
        ({}, {"sampler": Sampler(VOCAB, tokenizer=parts.tokenizer_with_end())}, r"eos_token_ids=\[256\]"),
        ({}, {"max_batch_size": 0}, "max_batch_size"),
    ],
)
def test_a_bad_call_is_refused(loaded, fields, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(*loaded, [[1], [2]], [SamplingParams(), SamplingParams(**fields)], **options)


def test_a_refused_call_leaves_nothing_in_the_sampler(loaded, logging_sampler):
    with pytest.raises(InvalidRequest, match="must not be empty"):
        generate(*loaded, [[1], []], sampler=logging_sampler)
    assert len(logging_sampler) == 0


def test_drafts_must_fit_a_sliding_window(loaded):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_attention_heads": 2, "vocab_size": VOCAB}
    layers = {"num_hidden_layers": 2, "sliding_window": 8, "sliding_window_pattern": 2}
    model = gemma3_text.Model(gemma3_text.ModelArgs("gemma3_text", **sizes, **layers))
    short = SamplingParams(seed=1, max_tokens=4)
    assert generate(model, loaded[1], [1], short, draft_model=loaded[0]) == generate(model, loaded[1], [1], short)
    with pytest.raises(InvalidRequest, match="sliding window of 8"):
        generate(model, loaded[1], [1, 2], short, draft_model=loaded[0])


def test_an_output_stays_within_a_context_of_another_name(loaded):
    sizes = {"n_ctx": 8, "n_positions": 8, "n_embd": 8, "n_head": 1, "n_layer": 1, "layer_norm_epsilon": 1e-5}
    model = gpt2.Model(gpt2.ModelArgs("gpt2", vocab_size=VOCAB, **sizes))
    (result,) = generate(model, loaded[1], [1, 2], SamplingParams(ignore_eos=True))
    assert len(result.choices[0].token_ids) == 6


def adapter_for(loaded, prompt, fields, **options):
    return LogitsAdapter(*loaded, prompt, SamplingParams(**fields), **(options or {"processors": PROCESSORS}))


def streamed(loaded, prompt, adapter, max_tokens=LENGTH, **options):
    options |= {"logits_processors": [adapter], "sampler": make_sampler(2.0, top_p=0.5)}
    return list(mlx_lm.stream_generate(*loaded, prompt, max_tokens, **options))


@pytest.mark.parametrize("with_drafts", [False, True])
def test_the_adapter_gives_the_table_in_stream_generate(loaded, llm, draft_model, with_drafts):
    from_drafts = []
    for each in (each for each in REQUESTS if LEFT_TO_MLX_LM.isdisjoint(each.fields)):
        adapter = adapter_for(loaded, each.prompt, each.fields)
        responses = streamed(loaded, each.prompt, adapter, draft_model=draft_model if with_drafts else None)
        from_drafts += [response.from_draft for response in responses]
        choice = adapter.finish(response.token for response in responses)
        assert comparable(choice) == comparable(llm.generate([each.prompt], each.params)[0].choices[0]), each.name
        assert len(responses) <= len(choice.token_ids) + 1
    assert set(from_drafts) == {False, with_drafts}


def test_adapters_in_a_batch_generator_keep_a_fault_to_its_request(loaded, logging_sampler, valkey, caplog):
    fields = [DOUBT | {"extra_args": logged("b")}, {"processors": {"fail_at": {"position": 0}}}]
    adapters = [adapter_for(loaded, *pair, sampler=logging_sampler) for pair in zip(PROMPTS, fields, strict=False)]
    generator, outputs = BatchGenerator(loaded[0], max_tokens=10, stop_tokens=[[EOS]]), [[], []]
    generator.insert(PROMPTS[:2], logits_processors=[[adapter] for adapter in adapters])
    while responses := generator.next_generated():
        for response in responses:
            outputs[response.uid].append(response.token)
    assert outputs == [expected.tokens(PROMPTS[0], DOUBT), [EOS]] and "as asked" in caplog.text
    assert [each.finish(output).finish_reason for each, output in zip(adapters, outputs, strict=True)] == [
        "length",
        "error",
    ]
    check_log(valkey, "b", PROMPTS[0], outputs[0])


def test_the_adapter_knows_the_part_of_the_prompt_that_is_in_a_cache(loaded):
    fields, cache = {"temperature": 0, "processors": {"checksum": {}}}, make_prompt_cache(loaded[0])
    loaded[0](mx.array([PROMPTS[0][:20]]), cache=cache)
    responses = streamed(loaded, PROMPTS[0][20:], adapter_for(loaded, PROMPTS[0], fields), 10, prompt_cache=cache)
    assert [response.token for response in responses] == expected.tokens(PROMPTS[0], fields)


def test_the_adapter_refuses_what_it_cannot_follow(loaded):
    with pytest.raises(InvalidRequest, match="stop: cannot be set in a LogitsAdapter"):
        adapter_for(loaded, [1], {"stop": "a"})
    for prompt in ([], [1, VOCAB], [[1]], "text"):
        with pytest.raises(InvalidRequest, match="prompt_ids"):
            adapter_for(loaded, prompt, {})
    with pytest.raises(ValueError, match="one for each request"):
        mlx_lm.batch_generate(*loaded, PROMPTS[:2], logits_processors=[adapter_for(loaded, PROMPTS[0], {})])
    adapter = adapter_for(loaded, [1], {"allowed_token_ids": [5]})
    streamed(loaded, [1], adapter)
    with pytest.raises(ValueError, match="one for each request"):
        streamed(loaded, [1, *[5] * LENGTH, 7, 8], adapter)  # as for a chat's next turn
    with pytest.raises(ValueError, match="not the one that logitsmith drew"):
        adapter.finish([5, 6])


def test_the_adapter_keeps_max_tokens_for_finish_in_budget(loaded):
    language = {"regex": "a{2,}[0-9]{3}", "finish_in_budget": True}
    fields = {"structured_outputs": language, "max_tokens": 9, "logit_bias": {loaded[1].encode("a")[0]: 100}}
    adapter = adapter_for(loaded, [1], fields)
    choice = adapter.finish(response.token for response in streamed(loaded, [1], adapter, max_tokens=20))
    assert choice.text[:6] == "a" * 6 and choice.text[6:].isdigit() and choice.stop_reason == "budget"
