"""From vLLM's parameters to ours. It runs in the front end, to refuse a request, and again in each worker."""

from typing import Any

from logitsmith.batch import alias_vllm
from logitsmith.contracts.processor import overrides
from logitsmith.hosts.common import arguments
from logitsmith.hosts.common.handover import PENALTIES, Handover, choose_handover
from logitsmith.hosts.vllm import config, v1_plug_ins
from logitsmith.hosts.vllm.searching.messages import ticket_of
from logitsmith.params import InvalidRequest, SamplingParams, limits
from logitsmith.params.errors import one_line, refusal
from logitsmith.params.hosted import HostedParams
from logitsmith.params.sampling import in_stages
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Sampler

# Fields that mean the same in vLLM, in the order of its pipeline.
_MASKS = ("allowed_token_ids", "logit_bias", "min_tokens")
_DRAW = ("temperature", "min_p", "top_k", "top_p", "seed")
# What vLLM still applies after it has called a logits processor, in each of its two interfaces.
AFTER_V1_PLUG_INS, AFTER_V2_PLUG_INS = (*PENALTIES, *_DRAW), _DRAW

_APPLIED_BY_VLLM = {
    *(*_MASKS, *PENALTIES, *_DRAW, *in_stages("engine")),
    *("bad_words", "logprobs", "prompt_logprobs"),
}
_REFUSED = dict.fromkeys(_APPLIED_BY_VLLM, "is applied by vLLM, so set vLLM's own parameter") | {
    "structured_outputs": "is applied by vLLM, so set vLLM's own parameter, which has no lenient or finish_in_budget",
    "logprobs_mode": "is set for the whole engine in vLLM, with --logprobs-mode",
    "structured_outputs_after_thinking": "is set for the whole engine in vLLM, with --reasoning-parser",
    "strip_prefix_space": "cannot change the text that vLLM returns",
    "search": "takes many vLLM requests, so call logitsmith.hosts.vllm.search with a vllm.LLM",
    "prediction": "works only in logitsmith's own engine, since vLLM has no drafts for one request",
    "stats": "cannot be returned through vLLM",
    "return_sampling_mask": "cannot be returned through vLLM",
}
_WORKER_ONLY = ("penalty_last_n", "penalty_exempt_ids")
# Features of vLLM that choose the token themselves.
_DRAWN_BY_VLLM = ("thinking_token_budget", "trace_decode_token_ids")
# What vLLM applies to the logits before it calls a sampler, and before it calls a plug-in in either interface.
_BEFORE_SAMPLERS = ("structured_outputs",)
_BEFORE_PLUG_INS = (*_BEFORE_SAMPLERS, *_MASKS, "bad_words", *PENALTIES)
_REFUSED_WITH_IGNORE_EOS = dict.fromkeys(
    ("confidence_stop", "repetition_detection"), "can end a request in vLLM only with EOS, which ignore_eos ignores"
)


class Translator:
    """Knows an operator's processors, and so which of a request's arguments are ours."""

    def __init__(self, vllm_config: Any) -> None:
        """With no config, as in a front end that we cannot see into, only `for_processors` may be used."""
        settings = self.settings = config.read_settings(vllm_config)
        self._vocab_size = vllm_config and vllm_config.model_config.get_vocab_size()
        self._obstacle_to_telemetry = vllm_config and config.obstacle_to_telemetry(vllm_config)
        self._watermark = config.watermark(vllm_config)
        if settings.alias_v1:
            alias_vllm()
        # Each of the operator's processors, with its class if it is a plug-in written for vLLM's V1 interface.
        self.entries = [(entry, v1_plug_ins.load_plug_in(entry)) for entry in settings.processors]
        self.plug_ins = [plug_in for _, plug_in in self.entries if plug_in]
        self.registry = Registry(entry for entry, plug_in in self.entries if not plug_in)
        self.sees_batches = bool(self.plug_ins or self.registry.batch_processors)
        self._for_everyone = bool(self.plug_ins) or arguments.acts_on_every_request(self.registry)

    def is_used_by(self, vllm_params: Any) -> bool:
        return self.changes_tokens(vllm_params) or self._asks_for_a_log(vllm_params) or bool(ticket_of(vllm_params))

    def changes_tokens(self, vllm_params: Any) -> bool:
        """Whether a processor or field of ours acts on the request, as opposed to its only being logged."""
        return self._for_everyone or arguments.names_ours(_extra(vllm_params), self.registry)

    def for_processors(self, vllm_params: Any, host_fields: tuple[str, ...] = AFTER_V2_PLUG_INS) -> SamplingParams:
        """Our own fields, and the `host_fields`, which vLLM has yet to apply when it calls a plug-in."""
        own = _own_fields(vllm_params, dict.fromkeys(_WORKER_ONLY, "needs --worker-cls logitsmith.hosts.vllm.Worker"))
        own["edited_by"] = _applied(vllm_params, _BEFORE_PLUG_INS)
        params = self._params(vllm_params, own, (*host_fields, "min_tokens"))  # which holds back a processor's stop
        if (name := drawn_by_vllm(vllm_params)) and _is_observed(self.registry, params):
            reason = "cannot be used with a processor that observes each draw, since vLLM then chooses the tokens"
            raise refusal(name, getattr(vllm_params, name), reason)
        return params

    def for_worker(self, vllm_params: Any) -> SamplingParams:
        """Everything that bears on the token."""
        if (name := drawn_by_vllm(vllm_params)) and self.is_used_by(vllm_params):
            reason = "needs vLLM's own sampler, so it cannot be used with logitsmith's options"
            raise refusal(name, getattr(vllm_params, name), reason)
        own = _own_fields(vllm_params, {})
        own_words = SamplingParams(bad_words_ids=own["bad_words_ids"]).bad_words_ids if "bad_words_ids" in own else ()
        own |= {
            "bad_words_ids": [*(vllm_params.bad_words_token_ids or ()), *own_words],
            "stop_token_ids": [token for token in vllm_params.all_stop_token_ids if 0 <= token < self._vocab_size],
            "edited_by": _applied(vllm_params, _BEFORE_SAMPLERS),
            "logprobs": None if scored_by_vllm(vllm_params) else vllm_params.logprobs,
        }
        return self._params(vllm_params, own, (*_MASKS, *PENALTIES, *_DRAW))

    def is_watermarked(self, vllm_params: Any, params: SamplingParams) -> bool:
        """Whether vLLM is to watermark the request's tokens. It does so as it draws, so ours would have no mark."""
        if self._watermark is None or getattr(vllm_params, "trace_decode_token_ids", None) is not None:
            return False
        opts_out = getattr(vllm_params, "watermarking", None) is False and not self._enforces_watermark
        samples_later = params.after_thinking and params.after_thinking.given().get("temperature")
        return not opts_out and bool(params.temperature or samples_later)

    def require_watermark_kept(self, vllm_params: Any, params: SamplingParams, sampler: Sampler) -> None:
        """Refuse a watermarked request if its parameters show that `Processors` would draw its tokens."""
        if not self.is_watermarked(vllm_params, params) or not self.changes_tokens(vllm_params):
            return
        handover = choose_handover(sampler, params, AFTER_V2_PLUG_INS)  # only the V2 runner has a watermark
        causes = {
            "a processor that observes tokens": _is_observed(self.registry, params),
            "after_thinking": params.after_thinking and params.after_thinking.given(),
            "a sampler that vLLM lacks, together with top_p or min_p": handover is Handover.TOKEN,
        }
        if cause := next((cause for cause, found in causes.items() if found), None):
            remedy = "the server enforces it" if self._enforces_watermark else "set watermarking to false to go without"
            message = f"watermarking: vLLM's watermark would be lost, as logitsmith draws the tokens for {cause}"
            raise InvalidRequest(f"{message}; {remedy}", "watermarking")

    @property
    def _enforces_watermark(self) -> bool:
        return bool(getattr(self._watermark, "enforce", False))

    def _params(self, vllm_params: Any, own: dict[str, Any], shared: tuple[str, ...]) -> SamplingParams:
        for plug_in in self.plug_ins:
            try:
                getattr(plug_in, "validate_params", lambda _: None)(vllm_params)
            except Exception as error:
                raise InvalidRequest(f"{plug_in.__name__}: {one_line(error)}", "extra_args") from error
        given = {name: getattr(vllm_params, name) for name in shared}
        given["extra_args"] = self._extra_args(vllm_params) or None
        if self.plug_ins:
            return v1_plug_ins.WithVllmParams(**own, **given, vllm_params=vllm_params)
        return HostedParams(**own, **given)

    def _asks_for_a_log(self, vllm_params: Any) -> bool:
        """With no sink, all the keys are taken to be for a V1 plug-in if there is one."""
        has_sink = self.settings.has_sink
        return (has_sink or not self.plug_ins) and arguments.asks_for_a_log(_extra(vllm_params), has_sink=has_sink)

    def _extra_args(self, vllm_params: Any) -> dict[str, Any]:
        given = _extra(vllm_params)
        extra_args = arguments.processor_arguments(given, self.registry)
        if self._asks_for_a_log(vllm_params):
            extra_args |= arguments.log_keys(
                given, has_sink=self.settings.has_sink, choices=vllm_params.n, obstacle=self._obstacle_to_telemetry
            )
        return extra_args


def _extra(vllm_params: Any) -> dict[str, Any]:
    return vllm_params.extra_args or {}


def _applied(vllm_params: Any, names: tuple[str, ...]) -> str:
    """Those of the fields that the request has set, in words. Each is off when it is empty or at our own default."""
    given = {name: getattr(vllm_params, name, None) for name in names}
    found = [name for name, value in given.items() if value and value != SamplingParams.model_fields[name].default]
    return f"vLLM's {' and '.join(found)}" if found else ""


def _is_observed(registry: Registry, params: SamplingParams) -> bool:
    return any(overrides(use.processor, "observe_token") for use in registry.resolve(params))


def drawn_by_vllm(vllm_params: Any) -> str | None:
    """The field, if any, for which `Worker` leaves this request's draw to vLLM's sampler."""
    return next((name for name in _DRAWN_BY_VLLM if getattr(vllm_params, name, None) is not None), None)


def scored_by_vllm(vllm_params: Any) -> bool:
    """Whether the request wants logprobs in a form that only vLLM's sampler gives."""
    is_too_many = not 0 <= (vllm_params.logprobs or 0) <= limits.MAX_LOGPROBS
    return is_too_many or bool(getattr(vllm_params, "logprob_token_ids", None))


def _own_fields(vllm_params: Any, also_refused: dict[str, str]) -> dict[str, Any]:
    refused = also_refused | _REFUSED | (_REFUSED_WITH_IGNORE_EOS if vllm_params.ignore_eos else {})
    return arguments.own_fields(_extra(vllm_params), refused)
