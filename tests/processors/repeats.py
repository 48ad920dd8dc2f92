"""DRY and the n-gram rule by brute force, and ways to read what the sampler does to a row."""

import numpy as np
import tokenizers
import torch
from hypothesis import strategies as st

LARGEST = float(np.finfo(np.float32).max)


def repeat_lengths(tokens, window=None):
    """For each token of the window, the longest run of last tokens that it has followed there."""
    tokens = tokens if window is None else tokens[max(len(tokens) - window, 0) :]
    lengths = {}
    for position, token in enumerate(tokens):
        length = 0
        while length < position and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        lengths[token] = max(lengths.get(token, 0), length)
    return lengths


def dry_penalties(tokens, params, spellings, breakers):
    texts = [spellings[token] for token in tokens]
    unbroken = len(tokens) - max(
        count
        for count in range(len(tokens) + 1)
        if count == 0 or any(_ends_in_last(breaker, texts[:count]) for breaker in breakers)
    )
    window = None if params.dry_penalty_last_n == -1 else params.dry_penalty_last_n
    penalties = np.zeros(len(spellings))
    for token, length in repeat_lengths(tokens, window).items():
        excess = min(length, unbroken) - params.dry_allowed_length
        if excess >= 0 and not any(breaker in spellings[token] for breaker in breakers):
            penalties[token] = min(params.dry_multiplier * params.dry_base**excess, LARGEST)
    return penalties


def _ends_in_last(breaker, texts):
    text = "".join(texts)
    return any(text[: len(text) - cut].endswith(breaker) for cut in range(len(texts[-1])))


def banned_by_ngrams(tokens, params):
    size, window = params.no_repeat_ngram_size, params.no_repeat_ngram_window
    recent = tokens if window is None else tokens[max(len(tokens) - window, 0) :]
    grams = [recent[first : first + size] for first in range(len(recent) - size + 1)]
    stem = recent[len(recent) - size + 1 :]
    return {gram[-1] for gram in grams if gram[:-1] == stem} - set(params.no_repeat_ngram_exempt_ids)


def edited_zeros(sampler, request_ids):
    """Rows of zeros after the sparse edits."""
    zeros = torch.zeros(len(request_ids), sampler.vocabulary.size)
    processed = sampler.process(zeros, request_ids)
    rows, failures = processed.logits, processed.row_errors
    assert not failures
    return rows.numpy()


def tokenizer_of(spellings):
    return tokenizers.Tokenizer(
        tokenizers.models.WordLevel({text: i for i, text in enumerate(spellings)}, spellings[0])
    )


@st.composite
def texts(draw, vocab_size, max_pieces=8):
    """Token lists made of a few motifs, so that long and overlapping repeats are common."""
    motifs = draw(st.lists(st.lists(st.integers(0, vocab_size - 1), min_size=1, max_size=4), min_size=1, max_size=3))
    pieces = draw(st.lists(st.tuples(st.sampled_from(motifs), st.integers(1, 4)), max_size=max_pieces))
    return [token for motif, times in pieces for token in motif * times]


def walk(sampler, params, tokens, prompt_length, rewinds):
    """Feed one request its output token by token, with detours that are rewound. Yields the history at each stop."""
    prompt_length = min(prompt_length, len(tokens))
    sampler.remove("walker")
    sampler.add("walker", params, prompt_ids=tokens[:prompt_length])
    yield tokens[:prompt_length]
    for length in range(prompt_length, len(tokens)):
        if detour := rewinds.get(length):
            sampler.commit(["walker"], [detour])
            yield tokens[:length] + detour
            sampler.rewind("walker", len(detour))
        sampler.commit(["walker"], [tokens[length]])
        yield tokens[: length + 1]


def detours(vocab_size):
    return st.dictionaries(st.integers(0, 30), st.lists(st.integers(0, vocab_size - 1), max_size=4), max_size=4)
