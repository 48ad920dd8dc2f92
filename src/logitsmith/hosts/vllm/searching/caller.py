"""`search`: our search methods over a live `vllm.LLM`."""

import itertools
import random
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.results import Choice, Result
from logitsmith.hosts.vllm import config
from logitsmith.hosts.vllm.searching.rounds import Rounds
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.finishing import reported_reason
from logitsmith.params.sampling import with_real_limit
from logitsmith.search import Found, Path, Search, longest_output, proposal
from logitsmith.text.calls import prompts_with_params, with_position
from logitsmith.text.prompts import PromptEncoder, room_for_output
from logitsmith.text.stops import StopChecker

_vocabularies: "weakref.WeakKeyDictionary[Any, Vocabulary]" = weakref.WeakKeyDictionary()  # by `vllm.LLM`


class _Request(NamedTuple):
    prompt_ids: list[int]
    params: SamplingParams
    seed: int
    search: Search


def search(llm: Any, prompts: Any, params: SamplingParams | Sequence[SamplingParams]) -> list[Result]:
    """Search for each prompt's outputs in a `vllm.LLM` that was started with `Processors`.

    `params` are logitsmith's, with `search` set: one for all prompts, or one for each. Results are in prompt order.
    """
    _check_engine(llm)
    vocabulary, batch, requests = _vocabulary_of(llm), prompts_with_params(prompts, params), []
    context = llm.llm_engine.vllm_config.model_config.max_model_len
    encoder = PromptEncoder(vocabulary, context)
    for position, (prompt, own) in enumerate(batch):
        try:
            requests.append(_request(_in_our_form(prompt), own, encoder, vocabulary, context))
        except InvalidRequest as error:
            raise with_position(error, position, len(batch)) from None
    with Rounds(llm, vocabulary.size) as rounds:
        _run(rounds, requests)
    return [
        Result(
            request.prompt_ids,
            [_choice(index, found, request.params, vocabulary) for index, found in enumerate(request.search.found)],
            cached_tokens=rounds.cached_tokens[position],
        )
        for position, request in enumerate(requests)
    ]


def _check_engine(llm: Any) -> None:
    if not hasattr(llm, "llm_engine") or not hasattr(llm, "collective_rpc"):
        raise refusal("llm", llm, "must be a vllm.LLM")
    if obstacle := config.obstacle_to_search(llm.llm_engine.vllm_config):
        raise InvalidRequest(f"llm: {obstacle}", "llm")
    if llm.llm_engine.has_unfinished_requests():  # stepping the engine would lose their outputs
        raise InvalidRequest("llm: has unfinished requests, so finish or abort them before a search", "llm")


def _vocabulary_of(llm: Any) -> Vocabulary:
    if llm not in _vocabularies:
        options = config.vocabulary_options(llm.llm_engine.vllm_config)
        vocabulary = Vocabulary(options.pop("vocab_size"), **options)
        try:
            _ = vocabulary.token_bytes
        except ValueError as error:
            raise InvalidRequest(f"llm: a search needs its tokens' text: {error}", "llm") from None
        _vocabularies[llm] = vocabulary
    return _vocabularies[llm]


def _request(prompt: Any, params: Any, encoder: PromptEncoder, vocabulary: Vocabulary, context: int) -> _Request:
    _check_params(params)
    (prompt_ids, _), params = encoder.encode(prompt), encoder.params_for(prompt, params)
    seed = random.SystemRandom().getrandbits(63) if params.seed in (None, -1) else params.seed
    length = longest_output(params, room_for_output(context, prompt_ids, (), params))
    params = with_real_limit(params, length)
    return _Request(prompt_ids, params, seed, Search(params, vocabulary, (), length, seed))


def _check_params(params: Any) -> None:
    if not isinstance(params, SamplingParams):
        raise refusal("params", type(params), "must be logitsmith's SamplingParams")
    if params.search is None:
        raise InvalidRequest('search: must be set, as in {"method": "smc"}', "search")
    if params.max_tokens == 0:
        raise refusal("max_tokens", 0, "must be at least 1 in a search")
    if params.prompt_logprobs is not None:
        raise refusal("prompt_logprobs", params.prompt_logprobs, "is not available in a search (use vLLM's generate)")


def _in_our_form(prompt: Any) -> Any:
    """vLLM's own form for token ids is taken too."""
    if isinstance(prompt, Mapping) and prompt.keys() == {"prompt_token_ids"}:
        return prompt["prompt_token_ids"]
    if isinstance(prompt, Mapping) and (keys := prompt.keys() & {"output_ids", "cache_salt"}):
        raise refusal("prompt", min(keys), "must not have output_ids or cache_salt in a search in vLLM")
    return prompt


def _run(rounds: Rounds, requests: list[_Request]) -> None:
    """Answer every search's jobs, a round of all of them at a time, until each has found its choices or has failed."""
    prompts, seeds = [each.prompt_ids for each in requests], [each.seed for each in requests]
    if refused := rounds.open(prompts, [proposal(each.params) for each in requests], seeds):
        raise with_position(refused[1], refused[0], len(requests))
    while active := {position: each for position, each in enumerate(requests) if each.search.jobs}:
        answers = iter(rounds.run([(position, job) for position, each in active.items() for job in each.search.jobs]))
        for position, request in active.items():
            own = list(itertools.islice(answers, len(request.search.jobs)))
            fault = next((answer for answer in own if not isinstance(answer, Path)), None)
            if isinstance(fault, InvalidRequest):
                raise with_position(fault, position, len(requests))
            if fault is None:
                request.search.answer([answer for answer in own if isinstance(answer, Path)])
            else:
                request.search.jobs, request.search.found = [], [Found(Path(dead_end=fault))] * request.params.n


def _choice(index: int, found: Found, params: SamplingParams, vocabulary: Vocabulary) -> Choice:
    path, stops = found.path, StopChecker(params, vocabulary, wants_text=True)
    if path.dead_end is not None:
        return Choice(index, finish_reason="error", error=path.dead_end)
    text = "".join(map(stops.push, path.token_ids))
    return Choice(
        index,
        text if stops.has_stopped else text + stops.flush(),
        path.token_ids,
        path.details,
        finish_reason="stop" if path.has_stopped else "length",
        stop_reason=reported_reason(stops.has_stopped, stops.stop_reason, path.stop_reason),
        score=found.score,
    )
