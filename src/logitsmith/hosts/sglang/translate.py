"""From SGLang's requests to our parameters. It runs in the front end, to refuse a request, and again in each rank.

A request is the front end's tokenised one or the scheduler's `Req`, which name their fields alike.
"""

from typing import Any, Literal

from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_spec
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.sampling.watermarking.runtime import watermark_request_enabled

from logitsmith.hosts.common import arguments
from logitsmith.hosts.common.handover import PENALTIES
from logitsmith.hosts.common.settings import Settings
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.finishing import CUTS_SHORT, finishes_in_budget
from logitsmith.params.hosted import HostedParams
from logitsmith.params.sampling import in_stages, with_real_limit
from logitsmith.registry.registry import Registry

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "logit_bias", "ignore_eos", *PENALTIES)
_SET_IN_SGLANG = (*_SAME_NAMES, *in_stages("engine"), "seed", "min_tokens", "logprobs", "prompt_logprobs")
_REFUSED = dict.fromkeys(_SET_IN_SGLANG, "is a parameter of SGLang's, so set it there") | {
    "logprobs_mode": "is set for the whole server in SGLang, with SGLANG_RETURN_ORIGINAL_LOGPROB",
    "strip_prefix_space": "cannot change the text that SGLang returns",
    "search": "cannot run in SGLang (use logitsmith.LLM or hosts.vllm.search)",
    "prediction": "works only in logitsmith's own engine",
    "stats": "cannot be returned through SGLang (log them with a req_id)",
    "return_sampling_mask": "cannot be returned through SGLang",
}
_DETERMINISTIC_SEED = 42  # what SGLang gives a request with no seed under --enable-deterministic-inference
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


class SglangSettings(Settings):
    sglang: Literal["1", "all"]  # with "all", requests that do not opt in are ours too, where they can be


class Translator:
    def __init__(self, settings: SglangSettings) -> None:
        self.settings, self.registry = settings, Registry(settings.processors)
        self._for_everyone = arguments.acts_on_every_request(self.registry)

    def takes(self, request: Any) -> bool:
        """Whether logitsmith draws the request's tokens, or else refuses it."""
        if request.sampling_params.max_new_tokens == 0:  # it is only scored, embedded or cached
            return False
        given = _custom(request)
        opts_in = arguments.names_ours(given, self.registry) or self._asks_for_a_log(given)
        return opts_in or self._for_everyone or (self.settings.sglang == "all" and not _obstacle(request))

    def params(self, request: Any, vocab_size: int) -> SamplingParams:
        """Everything that bears on the token. Raises `InvalidRequest`."""
        if obstacle := _obstacle(request):
            raise InvalidRequest(f"custom_params: logitsmith cannot sample a request under {obstacle}", "custom_params")
        sglang_params, given = request.sampling_params, _custom(request)
        shared = {name: getattr(sglang_params, name) for name in _SAME_NAMES}
        if sglang_params.top_k == 1 and sglang_params.temperature == 1:  # SGLang's spelling of temperature 0
            shared |= {"temperature": 0, "top_k": 0}
        elif sglang_params.top_k == TOP_K_ALL:
            shared["top_k"] = 0
        # The scheduler also gives some requests a grammar that they did not ask for, as for strict thinking.
        has_grammar = getattr(request, "grammar", None) or any(getattr(sglang_params, name) for name in _GRAMMARS)
        stop_token_ids = () if sglang_params.ignore_eos else sglang_params.stop_token_ids or ()  # as SGLang's rule
        params = HostedParams(
            **arguments.own_fields(given, _REFUSED),
            **shared,
            seed=_seed(sglang_params),
            min_tokens=sglang_params.min_new_tokens,
            stop_token_ids=tuple(token for token in stop_token_ids if 0 <= token < vocab_size),
            extra_args=self._extra_args(given, sglang_params.n) or None,
            edited_by="SGLang's grammar" if has_grammar else "",
        )
        return _with_limit(params, sglang_params) if finishes_in_budget(params) else params

    def _extra_args(self, given: dict[str, Any], choices: int) -> dict[str, Any]:
        public = {key: value for key, value in given.items() if not key.startswith("__")}  # SGLang adds its own
        extra_args = arguments.processor_arguments(public, self.registry)
        if self._asks_for_a_log(given):
            extra_args |= arguments.log_keys(given, has_sink=self.settings.has_sink, choices=choices)
        return extra_args

    def _asks_for_a_log(self, given: dict[str, Any]) -> bool:
        return arguments.asks_for_a_log(given, has_sink=self.settings.has_sink)


def vocabulary_options(model_config: Any, tokenizer: Any) -> dict[str, Any]:
    """The arguments of `Sampler` that describe the model's tokens. The EOS ids are all at which SGLang stops."""
    size, eos_token_ids = model_config.token_id_vocab_size, set(model_config.hf_eos_token_id or ())
    if tokenizer is not None:
        eos_token_ids |= {tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())} - {None}
    in_range = sorted(token for token in eos_token_ids if 0 <= token < size)
    return {"vocab_size": size, "tokenizer": tokenizer, "eos_token_ids": in_range}


def _with_limit(params: HostedParams, sglang_params: Any) -> SamplingParams:
    """SGLang's scheduler has cut `max_new_tokens` to the context by the first step. Its front end may have none."""
    conflicts = {"stop": sglang_params.stop_strs, "stop_regex": sglang_params.stop_regex_strs}
    if name := next((name for name, value in conflicts.items() if value), None):
        raise refusal(name, conflicts[name], CUTS_SHORT)
    if params.edited_by:
        raise InvalidRequest(f"custom_params: finish_in_budget cannot be used with {params.edited_by}", "custom_params")
    return params if sglang_params.max_new_tokens is None else with_real_limit(params, sglang_params.max_new_tokens)


def _seed(sglang_params: Any) -> int | None:
    seed: int | None = sglang_params.sampling_seed
    if seed is None and get_exec().deterministic.enable_deterministic_inference:
        return _DETERMINISTIC_SEED
    return 2**63 - 1 if seed == -1 else seed  # -1 is a seed like any other in SGLang, and none in logitsmith


def _custom(request: Any) -> dict[str, Any]:
    return request.sampling_params.custom_params or {}


def _obstacle(request: Any) -> str | None:
    """What would choose this request's tokens past our step, or keep the step's outcome from a part of the server."""
    sglang_params = request.sampling_params
    obstacles = {
        "speculative decoding": get_spec().speculative_algorithm,
        "a diffusion model": get_exec().dllm.dllm_algorithm,
        "disaggregation": get_disagg().disaggregation_mode != "null",
        "pipeline parallelism": get_parallel().pp_size > 1,
        "beam search": (sglang_params.beam_width or 1) > 1,
        "SGLang's watermark": watermark_request_enabled(sglang_params),
        "SGLang's custom_logit_processor": getattr(request, "custom_logit_processor", None),
        "return_sampling_mask": getattr(request, "return_sampling_mask", False),
    }
    return next((name for name, found in obstacles.items() if found), None)
