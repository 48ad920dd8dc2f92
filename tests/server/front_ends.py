"""Bodies in the shape that SillyTavern and Open WebUI send."""

import json

BREAKERS = ["\n", ":", '"', "*"]
STOPS = ["\nUser:", "\nNarrator:"]
WEBUI_ORDER = (
    "repetition_penalty presence_penalty frequency_penalty dry temperature dynamic_temperature quadratic_sampling "
    "top_n_sigma top_k top_p typical_p epsilon_cutoff eta_cutoff tfs top_a min_p adaptive_p mirostat xtc "
    "encoder_repetition_penalty no_repeat_ngram"
)
LLAMA_CPP_ORDER = "penalties dry top_n_sigma top_k typ_p tfs_z typical_p xtc top_p adaptive_p min_p temperature"


def each(names, value):
    return dict.fromkeys(names.split(), value)


# The default preset. Every back end that gets the whole body gets each setting under all its names.
OPENAI = {"prompt": "User: hi\nBot:", "max_tokens": 12, "temperature": 1, "top_p": 0.95, "stop": STOPS}
OPENAI |= each("frequency_penalty presence_penalty", 0)
VLLM = OPENAI | {"top_k": 0, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 0}
VLLM |= {"ignore_eos": False, "skip_special_tokens": True}
WHOLE = VLLM | each("max_new_tokens n_predict num_predict", 12)
WHOLE |= each("truncation_length num_ctx", 8192)
WHOLE |= each("rep_pen repeat_penalty", 1.1)
WHOLE |= each("rep_pen_range repetition_penalty_range repeat_last_n dry_penalty_last_n", 0)
WHOLE |= each("skew smoothing_factor top_a nsigma top_n_sigma min_keep mirostat mirostat_mode max_tokens_second", 0)
WHOLE |= each("typical typical_p tfs smoothing_curve guidance_scale rep_pen_slope", 1)
WHOLE |= each("add_bos_token include_reasoning", True)
WHOLE |= each("custom_token_bans negative_prompt", "")
WHOLE |= {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2}
WHOLE |= {"dry_sequence_breakers": json.dumps(BREAKERS)}
WHOLE |= {"xtc_probability": 0, "xtc_threshold": 0.1, "mirostat_tau": 5, "mirostat_eta": 0.1}
WHOLE |= {"adaptive_target": -0.01, "adaptive_decay": 0.9, "ban_eos_token": False, "banned_strings": []}
WHOLE |= {"stopping_strings": STOPS, "api_server": "http://127.0.0.1:8000"}
SILLY_TAVERN = {
    "generic": OPENAI,
    "vllm": VLLM | {"n": 1, "spaces_between_special_tokens": True},
    "ooba": WHOLE
    | each("min_length epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha", 0)
    | each("num_beams length_penalty encoder_repetition_penalty", 1)
    | each("do_sample temperature_last", True)
    | {"api_type": "ooba", "early_stopping": False, "sampler_priority": WEBUI_ORDER.split()},
    "llamacpp": WHOLE
    | {"api_type": "llamacpp", "samplers": LLAMA_CPP_ORDER.split(), "n": 1, "cache_prompt": True}
    | {"logit_bias": [], "grammar": "", "dry_sequence_breakers": BREAKERS},
    "koboldcpp": WHOLE
    | {"api_type": "koboldcpp", "sampler_order": [6, 0, 1, 3, 4, 2, 5], "trim_stop": True}
    | {"dry_sequence_breakers": BREAKERS},
}

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi", "name": "Ann"}]
SILLY_TAVERN_CHAT = {"messages": MESSAGES, "max_tokens": 12, "logit_bias": {}, "stop": STOPS}
SILLY_TAVERN_CHAT |= each("temperature top_p", 1) | each("frequency_penalty presence_penalty", 0)
SILLY_TAVERN_CHAT |= {"logprobs": True, "top_logprobs": 5}

# Open WebUI sends only the settings that are switched to "Custom", Ollama's among them.
OPEN_WEBUI = {"messages": MESSAGES, "max_tokens": 12, "stream_options": {"include_usage": True}}
OPEN_WEBUI_CUSTOM = OPEN_WEBUI | {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
OPEN_WEBUI_CUSTOM |= {"stop": STOPS, "logit_bias": {"64": 5}}
OPEN_WEBUI_CUSTOM |= {"mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5.0}
OPEN_WEBUI_CUSTOM |= {"repeat_last_n": 64, "repeat_penalty": 1.1, "tfs_z": 1}
OPEN_WEBUI_CUSTOM |= {"num_ctx": 2048, "num_batch": 512, "num_keep": 24, "num_thread": 2, "num_gpu": 0}
OPEN_WEBUI_CUSTOM |= {"use_mmap": True, "use_mlock": True, "keep_alive": "5m", "reasoning_effort": "none"}
