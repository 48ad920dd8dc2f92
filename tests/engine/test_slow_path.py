"""Models that run through transformers' own cache."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from logitsmith import LLM, SamplingParams
from logitsmith.engine.model.probe import probe
from tests.engine.families import assert_equals_transformers, greedy, logprobs_of, save_family
from tests.engine.tiny import CONTEXT, random_prompts, save_model
from tests.leaks import assert_idle

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    return folder, save_family(folder, "lfm2")


def slow_llm(folder, most_new_tokens=math.inf, **options):
    """The slow path for a model that has the fast one too, as if its cache could take no more than this."""
    with (
        mock.patch("logitsmith.engine.model.loading.is_packed", return_value=False),
        mock.patch(
            "logitsmith.engine.model.loading.probe",
            lambda module: probe(module)._replace(most_new_tokens=most_new_tokens),
        ),
    ):
        return LLM(folder, **options)


@contextlib.contextmanager
def counting_passes(llm):
    sizes = []

    def count(module, arguments, options):
        sizes.append(options["input_ids"].shape[1])

    with llm._engine.model._module.register_forward_pre_hook(count, with_kwargs=True):
        yield sizes


def tokens_of(results):
    return [[choice.token_ids for choice in result.choices] for result in results]


@pytest.mark.parametrize(
    "model_type", ["qwen3_5", "gemma4", "lfm2", "gpt_oss", "mamba", "bamba", "recurrent_gemma", "openai-gpt"]
)
def test_greedy_equals_transformers_under_preemption_and_says_so_once(model_type, tmp_path, caplog):
    assert_equals_transformers(tmp_path, save_family(tmp_path, model_type))
    (warning,) = [record for record in caplog.records if record.name == "logitsmith.engine"]
    assert warning.levelname == "WARNING"
    assert f"({model_type}) runs on the slow path" in warning.getMessage()


def test_experts_in_mxfp4_are_unpacked(tmp_path):
    """As gpt-oss is published: 32 weights of 4 bits to a block, with a power of two for each block."""
    config = save_family(tmp_path, "gpt_oss", intermediate_size=64).config
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    unpacking = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", quantization_config=unpacking)
    assert_equals_transformers(tmp_path, model)


@pytest.mark.parametrize("most_new_tokens", [math.inf, 1, 0])
@pytest.mark.parametrize("options", [{}, {"max_batch_size": 2, "kv_cache_tokens": 64, "prefill_tokens": 7}])
def test_every_kind_of_request_equals_the_fast_path(folder, most_new_tokens, options):
    prompt, other = random_prompts(20, 9)
    requests = [
        (prompt, SamplingParams(n=3, prompt_logprobs=0, **SEEDED)),
        (other, SamplingParams(n=2, temperature=0.1, **SEEDED)),
        ({"prompt": other, "output_ids": [5, 6, 7]}, SamplingParams(prompt_logprobs=0, **SEEDED)),
        (other * 2, SamplingParams(prediction=other, **SEEDED)),
        (prompt, SamplingParams(max_tokens=0, prompt_logprobs=0)),
        (other, SamplingParams(n=2, search={"method": "beam", "width": 3}, **SEEDED)),
        (other, SamplingParams(search={"method": "smc", "particles": 3}, **SEEDED)),
        (other, SamplingParams(search={"method": "mh", "block": 3, "moves": 2}, **SEEDED)),
    ]
    slow = slow_llm(folder, most_new_tokens, **options)
    ours, expected = (llm.generate(*zip(*requests, strict=True)) for llm in (slow, LLM(folder)))
    assert tokens_of(ours) == tokens_of(expected)
    for own, fast in zip(ours, expected, strict=True):
        own_logprobs, logprobs = ([each.logprob for each in (r.prompt_details or ())[1:]] for r in (own, fast))
        assert own_logprobs == pytest.approx(logprobs, abs=2e-4)
    assert_idle(slow._engine)


def test_choices_and_beams_go_on_from_copies_of_one_state(hybrid):
    folder, model = hybrid
    llm, (prompt,) = LLM(folder, prefix_cache=False), random_prompts(20)
    for params in ({"n": 3}, {"n": 3, "search": {"method": "beam", "width": 3}}):
        with counting_passes(llm) as sizes:
            (result,) = llm.generate(prompt, SamplingParams(logprobs=0, **params, **SEEDED))
        assert (sizes[0], set(sizes[1:])) == (20, {1})
        for choice in result.choices:
            expected = logprobs_of(model, prompt + choice.token_ids)[19:]
            assert [detail.logprob for detail in choice.details] == pytest.approx(expected, abs=2e-4)
    assert not llm._engine._scheduler.blocks._idle


def test_a_later_request_reuses_a_whole_sequence_of_its_own_salt(hybrid):
    folder, model = hybrid
    llm, (prompt,) = LLM(folder), random_prompts(20)
    longer = prompt + llm.generate(prompt, GREEDY)[0].choices[0].token_ids + [1, 2, 3]
    for request, cached in (({"prompt": longer, "cache_salt": "a"}, 0), (longer, 25), (longer[:24], 0)):
        (result,) = llm.generate(request, GREEDY)
        assert (result.cached_tokens, result.choices[0].token_ids) == (
            cached,
            greedy(model, result.prompt_token_ids, 6),
        )


@pytest.mark.parametrize(("most_new_tokens", "passes"), [(math.inf, [8, 8, 4, 1]), (1, [20, 1]), (0, [20, 21])])
def test_a_prompt_is_read_once_whatever_the_cache_can_take(folder, most_new_tokens, passes):
    llm = slow_llm(folder, most_new_tokens, prefill_tokens=8)
    with counting_passes(llm) as sizes:
        llm.generate(random_prompts(20), SamplingParams(max_tokens=2, ignore_eos=True))
    assert sizes == passes


def test_the_states_that_are_kept_stay_within_both_limits(hybrid):
    llm = LLM(hybrid[0], kv_cache_tokens=60, max_batch_size=3)
    manager, loads = llm._engine._scheduler.blocks, []
    for _ in llm.stream(random_prompts(*[2] * 8, 20, 25, 30, 22), GREEDY):
        states = [*manager._held, *manager._idle]
        loads.append((sum(len(state.token_ids) for state in states), len(manager._idle)))
    tokens, idle = map(max, zip(*loads, strict=True))
    assert (50 < tokens <= 60, idle) == (True, 3)


def test_a_pass_that_is_interrupted_leaves_no_state_to_reuse(hybrid):
    folder, model = hybrid
    llm, (prompt,) = LLM(folder), random_prompts(9)
    stream = llm.stream(prompt, GREEDY)
    longer = [*prompt, *next(stream).token_ids, 1]
    head = llm._engine.model._module.lm_head  # by then every layer has written to the cache
    with mock.patch.object(head, "forward", side_effect=MemoryError), pytest.raises(MemoryError):
        next(stream)
    assert tokens_of(llm.generate(longer, GREEDY)) == [[greedy(model, longer, 6)]]
    assert_idle(llm._engine)


def test_a_nan_fails_its_own_request_alone(hybrid):
    folder, model = hybrid
    llm = LLM(folder)
    embeddings = llm._engine.model._module.get_input_embeddings()
    embeddings.weight = torch.nn.Parameter(embeddings.weight.data.index_fill(0, torch.tensor([9]), torch.nan))
    broken, healthy = llm.generate([[1, 2, 9], [1, 2]], GREEDY)
    assert (broken.choices[0].finish_reason, healthy.choices[0].token_ids) == ("error", greedy(model, [1, 2], 6))


def test_the_probe_finds_a_cache_that_forgets_when_given_several_tokens(tmp_path):
    model = save_model(tmp_path)
    abilities = probe(model)
    assert abilities == (True, math.inf, model.config.vocab_size, 2 * 2 * 2 * 8 * 4)

    def forget(module, arguments, options):
        return arguments, options if options["input_ids"].shape[1] == 1 else {"input_ids": options["input_ids"]}

    model.register_forward_pre_hook(forget, with_kwargs=True)
    assert probe(model).most_new_tokens == 1


@pytest.mark.parametrize("model_type", ["lfm2", "jamba", "recurrent_gemma"])
def test_the_probe_is_not_misled_by_rounding_in_half_precision(model_type, tmp_path):
    model = save_family(tmp_path, model_type)
    expected = probe(model).most_new_tokens
    assert probe(model.to(torch.bfloat16)).most_new_tokens == expected


def test_a_model_without_a_limit_has_a_default_context_that_can_be_raised(tmp_path):
    save_family(tmp_path, "bloom")
    assert [LLM(tmp_path, max_model_len=length)._engine.context for length in (None, 20_000)] == [8192, 20_000]


def test_positions_that_a_model_skips_are_not_part_of_its_context(tmp_path):
    model = save_family(tmp_path, "roberta", pad_token_id=1)
    llm, prompt = LLM(tmp_path), [7] * (CONTEXT - 5)
    (choice,) = llm.generate(prompt, SamplingParams(temperature=0, ignore_eos=True, logprobs=0))[0].choices
    expected = logprobs_of(model, prompt + choice.token_ids)[-3:]
    assert [detail.logprob for detail in choice.details] == pytest.approx(expected, abs=2e-4)
