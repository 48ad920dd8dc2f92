"""What a request's parts take of Python's memory, in bytes. Each figure errs on the high side."""

from collections.abc import Sequence

import numpy as np

from logitsmith.contracts.detail import LOGPROB_BYTES, peek_mask
from logitsmith.engine import Delta, Request
from logitsmith.params import SamplingParams
from logitsmith.params.sampling import sequence_count
from logitsmith.params.search import Beam, Mh
from logitsmith.search.search import MOST_ENDINGS

PROMPT_TOKEN = 16  # its place in a list; all prompts share the integers
DETAIL = 512  # a `TokenDetail` and its numbers, without the top logprobs
# A token of a stream waits in a `Delta`. That takes half of this, but is also three objects for the collector to walk.
STREAMED_TOKEN = 1024
JOINED_TOKEN = 64  # a token of a whole reply: its id and its text
SEARCHED_TOKEN = 768  # a token that a search keeps: its `TokenDetail`, and the numbers that it is weighed by
PREDICTED_TOKEN = 40  # an integer in a tuple
NOTE_CHARACTER = 8
MASK_ID = 4  # a sampling mask stays packed
RESERVED_LOGPROBS = 2**18  # a request that asks for this many top logprobs reserves their memory in advance
_OBJECTS = {",": 96, ":": 64, "[": 192, "{": 192}
_SHORT_PIECE = 1024
_LOOKUP_TOKEN = 4  # each choice searches a copy of the prediction for drafts


def parsed(piece: bytes) -> int:
    """What a piece of a body adds once it is parsed and checked. Each comma, colon or bracket stands for an object."""
    most = 22 * len(piece)
    if len(piece) <= _SHORT_PIECE:
        return most
    codes = np.frombuffer(piece, np.uint8)  # `bytes.count` is far slower on a list of numbers
    objects = sum(size * int(np.count_nonzero(codes == ord(mark))) for mark, size in _OBJECTS.items())
    return min(6 * len(piece) + objects, most)


def bad_words(params: SamplingParams) -> int:
    """Each word has up to three spellings, each of up to one token for a byte."""
    return sum(512 + 16 * len(word.encode(errors="replace")) for word in params.bad_words)


def prompts(requests: Sequence[Request]) -> int:
    """The prompts' tokens, with their logprobs. A prompt's choices share both, but a search copies the tokens."""
    params = requests[0].params
    top, copies = params.prompt_logprobs, 1 + _paths(params) if params.search else 1
    each = PROMPT_TOKEN * copies + (0 if top is None else DETAIL + LOGPROB_BYTES * top)
    return each * sum(len(request.prompt_ids) for request in requests)


def prediction(requests: Sequence[Request]) -> int:
    """Its token ids, which all prompts share. Its text is part of the body."""
    params = requests[0].params
    return len(params.prediction or ()) * (PREDICTED_TOKEN + _LOOKUP_TOKEN * params.n * len(requests))


def search(request: Request, vocabulary_size: int) -> int:
    """What a running search holds by now. Its sampling masks cannot be seen, so each counts as the widest possible."""
    params, progress = request.params, request.progress
    tokens = min(progress.search_tokens, _paths(params) * progress.search_length)
    mask = MASK_ID * _widest_mask(params, vocabulary_size) if params.return_sampling_mask else 0
    candidates = 0  # the next tokens of every beam, of which one step keeps few
    if isinstance(params.search, Beam) and tokens:
        candidates = params.search.width * (2 * params.search.width + min(len(params.stop_token_ids), MOST_ENDINGS))
    return tokens * (_searched_token(params) + mask) + candidates * SEARCHED_TOKEN


def wants_details(params: SamplingParams) -> bool:
    return params.logprobs is not None or params.stats or params.return_sampling_mask


def mask_ids(delta: Delta) -> int:
    """How many ids the delta's sampling masks hold. Nothing in the request says so in advance."""
    return sum(len(mask) for mask in map(peek_mask, delta.details) if mask is not None)


def token(params: SamplingParams, *, streamed: bool) -> int:
    """One generated token, until it is written. Its notes and its sampling mask come on top."""
    detail = DETAIL + LOGPROB_BYTES * (params.logprobs or 0) if wants_details(params) else 0
    return detail + (STREAMED_TOKEN if streamed else JOINED_TOKEN)


def reserved(requests: Sequence[Request], *, streamed: bool) -> int:
    """A reply that is sure to be large is reserved whole, so that it is refused before it is begun and not half-way.

    Any other is counted as it grows, since most end long before the limit on their length.
    """
    params = requests[0].params
    length = sum(request.max_tokens for request in requests)
    if params.max_tokens is None or sequence_count(params) * length * (params.logprobs or 0) < RESERVED_LOGPROBS:
        return 0
    searched = _paths(params) * _searched_token(params) if params.search else 0
    return length * max(params.n * token(params, streamed=streamed), searched)


def _paths(params: SamplingParams) -> int:
    """How many outputs a search keeps. A chain of Metropolis-Hastings has its own, and the one that is proposed."""
    return sequence_count(params) * (2 if isinstance(params.search, Mh) else 1)


def _searched_token(params: SamplingParams) -> int:
    return SEARCHED_TOKEN + (DETAIL + LOGPROB_BYTES * (params.logprobs or 0) if wants_details(params) else 0)


def _widest_mask(params: SamplingParams, vocabulary_size: int) -> int:
    may_change = params.after_thinking or params.processors  # either can set another `top_k`
    top_k = params.top_k if params.top_k > 0 and not may_change else vocabulary_size
    return min(top_k, len(params.allowed_token_ids or ()) or vocabulary_size, vocabulary_size)
