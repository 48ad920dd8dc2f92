"""`decode`: transformers' own loop for the model and its cache, with our sampler choosing the tokens."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from transformers import LogitsProcessorList, StoppingCriteriaList

from logitsmith.hosts.common.frames import host_frames
from logitsmith.hosts.transformers.hooks import DecodeHooks, Row
from logitsmith.hosts.transformers.prompts import for_each_prompt, shared_seed, unpadded
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.sampling import with_real_limit
from logitsmith.sampler import Sampler

# Arguments of generate() that SamplingParams replaces, and the classes that generate() makes of them.
_REPLACED = {
    "repetition_penalty": "RepetitionPenaltyLogitsProcessor",
    "temperature": "TemperatureLogitsWarper",
    "top_h": "TopHLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}


def decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    processors: Iterable[Any] = (),
    sampler: Sampler | None = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this to `generate()` as `custom_generate`, with one `sampling_params` for all prompts or one for each.

    `processors` registers processors for the call; or pass a `sampler` of your own, which may serve many calls.
    With `return_dict_in_generate`, the output also has each row's `details`, `finish_reasons`, `stop_reasons`,
    `errors` and `telemetry_lost`.
    """
    given = _generate_arguments() | model_kwargs
    streamer, tokenizer = given.get("streamer"), given.get("tokenizer")
    model_kwargs |= {"streamer": streamer, "synced_gpus": bool(given.get("synced_gpus"))}
    model_kwargs.pop("tokenizer", None)
    config = copy.copy(generation_config)
    config.do_sample = False  # the loop then takes the argmax of scores in which only our token is left
    eos = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()  # noqa: SLF001

    def make_sampler(logits: torch.Tensor) -> Sampler:
        options: dict[str, Any] = {"eos_token_ids": eos, "tokenizer": tokenizer, "processors": processors}
        return Sampler(logits.shape[1], device=logits.device, seed=shared_seed(), **options)

    try:
        _check(given, config, sampler, processors)
        mask = model_kwargs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
        rows = _rows(sampling_params, unpadded(input_ids, mask), config.num_return_sequences or 1)
        criteria = _criteria(stopping_criteria, rows, given, config, input_ids.shape[1])
        rows = _within_length(rows, criteria, input_ids.shape[1])
        with DecodeHooks(rows, make_sampler if sampler is None else lambda _: sampler, criteria, config) as hooks:
            steps = LogitsProcessorList([*_kept_processors(logits_processor, given), hooks.logits_processor])
            stops = StoppingCriteriaList([*(each for each in criteria if _is_length(each)), hooks.stopping_criterion])
            output = model._sample(input_ids, steps, stops, config, **model_kwargs)  # noqa: SLF001
        return hooks.extend_output(output)
    except BaseException:
        if streamer is not None:
            streamer.end()  # or its reader would wait for ever
        raise


def _generate_arguments() -> dict[str, Any]:
    """The keyword arguments of the running `generate()`, which drops the streamer and tokenizer on the way here."""
    for frame in host_frames("transformers"):
        if frame.f_code.co_name == "generate":
            wrapper = frame.f_back.f_locals if frame.f_back else {}  # torch.no_grad's, which holds them untouched
            named = {name: frame.f_locals.get(name) for name in ("streamer", "assistant_model")}
            return {**wrapper.get("kwargs", {}), **named}
    return {}


def _check(given: dict[str, Any], config: Any, sampler: Sampler | None, processors: Iterable[Any]) -> None:
    for name in _REPLACED:
        if given.get(name) is not None:
            raise refusal(name, given[name], "belongs in sampling_params when decode is used")
    if (config.num_beams or 1) > 1 or given.get("assistant_model") is not None or config.prompt_lookup_num_tokens:
        raise ValueError("decode draws one token at a time: use LogitsAdapter with beams or assisted decoding")
    if given.get("do_sample") is False and given.get("sampling_params") is None:
        raise refusal("do_sample", False, "is replaced by SamplingParams(temperature=0) when decode is used")
    if sampler is not None and processors:
        raise ValueError("pass processors to the Sampler, when you pass a sampler")


def _rows(sampling_params: Any, prompts: list[list[int]], copies: int) -> list[Row]:
    each = for_each_prompt(SamplingParams() if sampling_params is None else sampling_params, len(prompts) // copies)
    for params in each:
        if params.n not in (1, copies):
            raise refusal("n", params.n, f"must equal num_return_sequences ({copies})")
        if params.max_tokens == 0:
            raise refusal("max_tokens", 0, "must be at least 1 in generate()")
        if params.prompt_logprobs is not None:
            raise refusal("prompt_logprobs", params.prompt_logprobs, "is not available in generate()")
    return [Row(each[row // copies], prompt, row % copies) for row, prompt in enumerate(prompts)]


def _criteria(prepared: StoppingCriteriaList, rows: list[Row], given: dict[str, Any], config: Any, width: int) -> Any:
    """The call's stopping criteria. EOS is ours to judge, and `max_tokens` replaces a length that is only a default."""
    own = given.get("stopping_criteria") or ()
    criteria = [each for each in prepared if each in own or not isinstance(each, transformers.EosTokenCriteria)]
    limits = [row.params.max_tokens or 0 for row in rows]
    asked = any(given.get(name) is not None for name in ("max_length", "max_new_tokens", "generation_config"))
    if all(limits) and not asked and config.cache_implementation is None:  # other caches are already sized
        criteria = [each for each in criteria if each in own or not _is_length(each)]
        criteria.append(transformers.MaxLengthCriteria(width + max(limits)))
    return StoppingCriteriaList(criteria)


def _within_length(rows: list[Row], criteria: StoppingCriteriaList, width: int) -> list[Row]:
    """Rows that share their parameters still do, since they count as one request."""
    if not (lengths := [each.max_length for each in criteria if _is_length(each)]):
        return rows
    limited = {id(row.params): with_real_limit(row.params, min(lengths) - width) for row in rows}
    return [row._replace(params=limited[id(row.params)]) for row in rows]


def _is_length(criterion: Any) -> bool:
    return isinstance(criterion, transformers.MaxLengthCriteria)


def _kept_processors(prepared: LogitsProcessorList, given: dict[str, Any]) -> list[Any]:
    """The call's own processors and constraints, less those that stand for a model's sampling defaults."""
    own = given.get("logits_processor") or ()
    return [each for each in prepared if each in own or type(each).__name__ not in _REPLACED.values()]
