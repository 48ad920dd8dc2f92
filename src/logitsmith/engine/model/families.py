"""Which of transformers' models the engine runs, and which of those take the fast path."""

from typing import Any

import transformers

# Models whose layers mix tokens only through `AttentionInterface` and tell it their window and soft cap. Anything
# else (recurrent layers, ALiBi, attention sinks, a window that lives in the mask) would run and give wrong text.
# benchmarks/families.py holds each of these to transformers, and finds further candidates.
PACKED_FAMILIES = (
    *("afmoe", "apertus", "arcee", "aria_text", "beam", "biogpt", "bitnet", "cohere", "cohere2", "cohere2_moe"),
    *("ctrl", "cwm", "dots1", "ergo", "ernie4_5", "ernie4_5_moe", "exaone", "exaone4", "exaone_moe", "flex_olmo"),
    *("gemma", "gemma2", "gemma3_text", "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neox", "granite"),
    *("granitemoe", "granitemoehybrid", "granitemoeshared", "helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3"),
    *("hyperclovax", "internlm3", "iquestcoder", "jais2", "kolibri1", "laguna", "llama", "mellum", "minicpm5_moe"),
    *("minimax_m2", "ministral", "ministral3", "mistral", "mixtral", "modernbert-decoder", "nanochat", "olmo"),
    *("olmo2", "olmo3", "olmoe", "opt", "param2moe", "persimmon", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    *("sarvam_moe", "seed_oss", "smollm3", "solar_open", "starcoder2", "vaultgemma"),
)
PACKED_WRAPPERS = ("gemma3", "mistral3")  # multimodal models that hand text to their text model unchanged
_PACKED_LAYERS = {"attention", "full_attention", "sliding_attention"}


def auto_class(config: Any) -> Any:
    """The class that loads this model with its head for text, if transformers has one."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def why_not_causal(config: Any) -> str | None:
    """What the config alone shows. It saves loading weights that `probe` would only refuse."""
    if config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if auto_class(config) is None:
        return "transformers has no class that continues text with it"
    text = config.get_text_config(decoder=True)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")  # or "vision", for images
    if is_encoder or is_bidirectional or any(getattr(text, flag, True) is False for flag in ("is_causal", "causal")):
        return "its attention is not causal"
    return None


def is_packed(config: Any) -> bool:
    """Whether a step's sequences can pass through the model together, over the engine's own KV cache."""
    text = config.get_text_config(decoder=True)
    if text.model_type not in PACKED_FAMILIES or (text is not config and config.model_type not in PACKED_WRAPPERS):
        return False
    has_uniform_layers = not getattr(text, "is_heterogeneous", False)  # the KV cache has one shape for all
    return has_uniform_layers and set(getattr(text, "layer_types", None) or ()) <= _PACKED_LAYERS
