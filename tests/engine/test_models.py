"""The packed model against transformers' own."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from logitsmith import LLM, SamplingParams
from tests.engine.families import assert_equals_transformers, greedy, logprobs_of, save_family
from tests.engine.tiny import CONTEXT, END, EOS, VOCAB, random_prompts, save_model
from tests.leaks import assert_idle

WINDOW = {"sliding_window": 11}
MIXED = WINDOW | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
SETTINGS = {
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "mistral": WINDOW,
    "mixtral": WINDOW | EXPERTS,
    "phi3": WINDOW,
    "qwen2": MIXED,
    "qwen3": MIXED | {"head_dim": 16},
    "qwen3_moe": WINDOW | EXPERTS | {"use_sliding_window": True, "moe_intermediate_size": 16},
    "smollm3": MIXED | {"no_rope_layer_interval": 2},
    "starcoder2": WINDOW,
}


@pytest.mark.parametrize("model_type", [*SETTINGS, "gemma", "gpt_neox", "llama", "olmo2", "phi"])
def test_greedy_equals_transformers_with_chunked_prefill_and_preemption(model_type, tmp_path):
    model = save_model(tmp_path, model_type, **SETTINGS.get(model_type, {}))
    llm = LLM(tmp_path, kv_cache_tokens=128, prefill_tokens=13)
    prompts = random_prompts(31, 1, 63)
    params = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        choice = result.choices[0]
        assert choice.token_ids == greedy(model, prompt, 14)
        ours = [detail.logprob for detail in result.prompt_details[1:] + choice.details]
        assert ours == pytest.approx(logprobs_of(model, prompt + choice.token_ids), abs=2e-4)
    assert llm._engine.counts().preemptions > 0
    assert_idle(llm._engine)


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "ministral", "ministral3", "olmo3", "cohere2"])
def test_further_families_and_multimodal_checkpoints_take_the_fast_path(model_type, tmp_path, caplog):
    """benchmarks/families.py does the same for every family."""
    engine = assert_equals_transformers(tmp_path, save_family(tmp_path, model_type))._engine
    assert (engine.model.serial, engine.model.context, engine.sampler.vocabulary.size) == (None, CONTEXT, VOCAB)
    assert "slow path" not in caplog.text


def test_a_hybrid_family_takes_the_fast_path_if_all_its_layers_are_attention(tmp_path):
    model = save_family(tmp_path, "granitemoehybrid", layer_types=["full_attention"] * 4)
    assert assert_equals_transformers(tmp_path, model)._engine.model.serial is None


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_a_multimodal_checkpoint_has_the_eos_ids_of_both_its_configs(model_type, tmp_path):
    save_family(tmp_path, model_type, eos_token_id=7)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 8
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert set(LLM(tmp_path)._engine.sampler.vocabulary.eos_token_ids) == {EOS, END, 7, 8}


def test_a_real_model_equals_transformers_under_preemption(model_name, tokenizer):
    llm = LLM(model_name, dtype="float32", kv_cache_tokens=96, prefill_tokens=24)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    story = (
        "Once upon a time, in a small village at the foot of a very tall mountain, far from any road, there lived an"
    )
    prompts = [{"messages": chat}, story + " old woman and her"]
    answer, tale = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12))
    assert answer.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("The capital of France is Paris.", "stop")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    assert tale.choices[0].token_ids == greedy(model, tale.prompt_token_ids, 12)
    assert tale.choices[0].text == tokenizer.decode(tale.choices[0].token_ids)
    assert llm._engine.counts().preemptions > 0


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_half_precision_stays_near_float32(dtype, tmp_path):
    model = save_model(tmp_path, initializer_range=0.1)
    prompts = random_prompts(40, 3)
    results = LLM(tmp_path, dtype=dtype).generate(prompts, SamplingParams(max_tokens=8, seed=0, logprobs=0))
    for prompt, result in zip(prompts, results, strict=True):
        expected = logprobs_of(model, prompt + result.choices[0].token_ids)[len(prompt) - 1 :]
        assert [detail.logprob for detail in result.choices[0].details] == pytest.approx(expected, abs=0.03)


def test_blocks_that_lie_far_apart_give_the_same_tokens(llm):
    prompts = random_prompts(5, 200, 200, 5)
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in (12, 1, 1, 12)]
    together = [result.choices[0].token_ids for result in llm.generate(prompts, params)]
    assert together == [llm.generate(*request)[0].choices[0].token_ids for request in zip(prompts, params, strict=True)]


def test_a_nan_stays_in_its_own_sequence_and_leaves_with_it(llm):
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    healthy = [[1] * 3, [2] * 70]
    alone = [result.choices[0] for result in llm.generate(healthy, params)]
    deltas = llm.stream([[3] * 20, *healthy], params)
    first = [next(deltas) for _ in range(3)]
    scheduler = llm._engine._scheduler
    scheduler.blocks.cache._pool[:, :, scheduler.running[0].table.blocks[0].place] = torch.nan
    rest = list(deltas)
    assert [delta.request_id for delta in rest if delta.error] == [0]
    for position in (1, 2):
        own = [delta.token_ids[0] for delta in first + rest if delta.request_id == position]
        assert own == alone[position - 1].token_ids
    assert [result.choices[0] for result in llm.generate(healthy, params)] == alone


def test_a_prompt_that_cannot_be_scored_fails_alone(llm):
    llm._engine.model._module.get_input_embeddings().weight.data[9] = torch.nan
    params = SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=0)
    broken, healthy = llm.generate([[1, 9, 2], [1, 2]], params)
    assert "NaN" in broken.choices[0].error
    assert healthy.choices == llm.generate([1, 2], params)[0].choices


def test_every_eos_id_of_the_model_is_known(llm):
    assert set(llm._engine.sampler.vocabulary.eos_token_ids) == {EOS, END}


def test_longrope_is_held_to_the_length_where_sequences_cannot_rescale_each_other(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert LLM(tmp_path)._engine.context == 64


@pytest.mark.parametrize("model_type", ["t5", "bart", "whisper", "bert", "xlm", "modernbert", "vit", "clip"])
def test_what_is_not_a_causal_text_model_is_refused_by_name(model_type, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"this '{model_type}' model is not a causal text model"):
        LLM(tmp_path)


def test_a_model_whose_config_hides_that_it_looks_ahead_is_refused(tmp_path):
    save_family(tmp_path, "xlnet")
    with pytest.raises(ValueError, match=r"'xlnet' model is not a causal text model: its logits depend on later"):
        LLM(tmp_path)


def test_bidirectional_attention_is_refused(tmp_path):
    transformers.Gemma3TextConfig(use_bidirectional_attention=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not causal"):
        LLM(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "gemma"])
@pytest.mark.parametrize(
    ("pattern", "problem"), [("config.json", "config.json"), ("tokenizer*", "tokenizer"), ("model.*", "weights")]
)
def test_a_folder_that_lacks_a_part_is_refused(model_type, pattern, problem, tmp_path):
    save_model(tmp_path, model_type)
    for path in tmp_path.glob(pattern):
        path.unlink()
    with pytest.raises(ValueError, match=f"cannot load the model '.*': it.*{problem}"):
        LLM(tmp_path)


def test_missing_weights_are_not_made_up(tmp_path):
    save_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"device": "abacus"},
        {"max_batch_size": 0},
        {"prefill_tokens": 0},
        {"kv_cache_tokens": -1},
        {"max_model_len": 257},
        {"max_model_len": 100, "kv_cache_tokens": 64},
    ],
)
def test_a_bad_option_is_named(options, folder):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        LLM(folder, **options)
