"""A tiny random model of any of transformers' families, and the check that the engine equals transformers on it."""

import dataclasses

import pytest
import torch
import transformers

from logitsmith import LLM, SamplingParams
from logitsmith.engine.model.families import auto_class
from tests.engine.tiny import CONTEXT, END, EOS, VOCAB, make_tokenizer, random_prompts
from tests.leaks import assert_idle

LAYERS = 4
# Each size goes to every config that has a field of one of its names. Windows are far shorter than the prompts.
_NAMES_OF_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size output_vocab_size",
    CONTEXT: "max_position_embeddings n_positions max_seq_len context_length max_target_positions",
    64: "mamba_d_ssm ngram_vocab_size_base",
    48: "intermediate_size ffn_dim decoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff dense_intermediate_size "
    "first_dense_intermediate_size mlp_only_intermediate_size d_inner dim_ff",
    32: "hidden_size d_model n_embd embedding_size word_embed_proj_dim lru_width emb_dim embedding_dim out_hidden_size "
    "input_embedding_size output_embedding_size ple_embed_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank "
    "mamba_d_head mamba_head_dim mamba_headdim global_head_dim index_head_dim indexer_head_dim router_hidden_size",
    11: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size floor_scale",
    8: "head_dim swa_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim dim_head "
    "linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size chunk_size mamba_chunk_size "
    "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank query_pre_attn_scalar d_head",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads swa_num_attention_heads "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads index_n_heads indexer_n_heads rotary_dim "
    "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k "
    "max_window_layers num_kv_shared_layers no_rope_layer_interval depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    EOS: "eos_token_id forced_eos_token_id bos_token_id",
}
_SIZES = {name: size for size, names in _NAMES_OF_SIZES.items() for name in names.split()}
_SIZES |= dict.fromkeys(
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks"), LAYERS
)
_SIZES |= {"pad_token_id": 0, "initializer_range": 0.2, "is_decoder": True, "use_sliding_window": True}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
# What a family needs besides, to be built at all or to use every kind of layer that it has.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": LAYERS},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": _MIXED | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _MIXED | {"global_head_dim": 16, "use_bidirectional_attention": "vision"},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID | {"position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "mamba2": {"num_heads": 8},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "modernbert-decoder": {"local_attention": 22},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config_class, **settings):
    default = config_class()
    fields = {field.name for field in dataclasses.fields(default)}
    tiny = {name: size for name, size in _SIZES.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention has no groups
        tiny["num_key_value_heads"] = tiny.get("num_attention_heads")
    for name in fields & {"layer_types", "layers_block_type"}:
        if kinds := list(dict.fromkeys(getattr(default, name) or ())):
            if kinds == ["full_attention"] and "sliding_window" in fields:  # windows that are off by default
                kinds = _MIXED["layer_types"]
            tiny[name] = (kinds * LAYERS)[:LAYERS]
    for name in config_class.sub_configs:
        if part := getattr(default, name, None):
            tiny[name] = tiny_config(type(part))
    return config_class(**(tiny | SETTINGS.get(config_class.model_type, {}) | settings))


def save_family(folder, model_type, **settings):
    """Write a model and its tokenizer to `folder`, and return the model as transformers loads it."""
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], **settings)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    torch.manual_seed(0)
    model = (transformers.AutoModelForImageTextToText if is_multimodal else auto_class(config)).from_config(config)
    for weight in model.parameters():  # biases, norms and sinks start at values that change nothing
        weight.data += 0.05 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig(eos_token_id=[END])
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype="float32", attn_implementation="eager")


def logprobs_of(model, token_ids):
    with torch.inference_mode():
        logprobs = model(input_ids=torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(logprobs)), token_ids[1:]].tolist()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "eos_token_id": None}
    return model.generate(input_ids=ids, **options)[0, len(prompt) :].tolist()


def assert_equals_transformers(folder, model):
    """Greedy tokens and every logprob, in a batch, with chunked prefill and preemption. Returns the `LLM`."""
    llm = LLM(folder, kv_cache_tokens=128, prefill_tokens=24)
    prompts = random_prompts(31, 1, 63, 28)
    params = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        choice = result.choices[0]
        assert choice.token_ids == greedy(model, prompt, 10), "other tokens"
        ours = [detail.logprob for detail in result.prompt_details[1:] + choice.details]
        assert ours == pytest.approx(logprobs_of(model, prompt + choice.token_ids), abs=2e-4), "other logprobs"
    assert llm._engine.counts().preemptions > 0, "no preemption"
    assert_idle(llm._engine)
    return llm
