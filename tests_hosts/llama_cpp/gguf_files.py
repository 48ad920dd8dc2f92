"""Writes a transformers Llama as a float32 GGUF file, so that llama.cpp runs the weights that the other hosts do."""

import json

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def convert(model_name, path, write_tokens=None):
    """`write_tokens(writer)` replaces the model's own byte-level tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    writer = gguf.GGUFWriter(path, "llama")
    _write_sizes(writer, model.config)
    if write_tokens:
        write_tokens(writer)
    else:
        _write_byte_level_tokens(writer, AutoTokenizer.from_pretrained(model_name))
    _write_weights(writer, model)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _write_sizes(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)


def _write_byte_level_tokens(writer, tokenizer):
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    tokens = range(len(tokenizer))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(tokens)))
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["no merge"])  # llama.cpp insists on one
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _write_weights(writer, model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():  # which lists a tied output layer only once
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbouring pairs.
            weight = weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
