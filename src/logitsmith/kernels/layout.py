"""The records that every back end reads, and the codes that they hold."""

from enum import IntEnum

import numpy as np

NONE = -1  # no slot, mask, token or logprobs

# One record for each slot. Every field is 8 bytes, so a table can be viewed as an int64 or float64 matrix.
# Fields named as in SamplingParams mean the same; the exceptions are noted.
SLOT = np.dtype(
    [
        ("key", "i8"),  # the random stream, see `rng`
        ("position", "i8"),  # output tokens so far
        ("mask", "i8"),  # row of State.masks, or NONE
        ("start", "i8"),  # the slot's entries are State.entries[start : start + length]
        ("length", "i8"),
        ("capacity", "i8"),
        ("penalised", "i8"),  # whether committed tokens are tallied in the entries
        ("lift", "f8"),  # no entry raises a logit by more than this
        ("min_tokens", "i8"),
        ("repetition_penalty", "f8"),
        ("frequency_penalty", "f8"),
        ("presence_penalty", "f8"),
        ("temperature", "f8"),
        ("dynatemp_range", "f8"),
        ("dynatemp_exponent", "f8"),
        ("temperature_last", "i8"),
        ("top_n_sigma", "f8"),
        ("min_p", "f8"),
        ("top_k", "i8"),  # 0 when off, otherwise below the vocabulary size
        ("top_p", "f8"),
        ("typical_p", "f8"),
        ("epsilon_cutoff", "f8"),
        ("eta_cutoff", "f8"),
        ("xtc_probability", "f8"),
        ("xtc_threshold", "f8"),
        ("logprobs", "i8"),  # NONE when off, otherwise at most the vocabulary size
        ("logprobs_mode", "i8"),  # a Mode
        ("stats", "i8"),  # 0, 1 or RAW_STATS
        ("observed", "i8"),  # whether to report Value.SAMPLED_LOGPROB
    ]
)
RAW_STATS = 2  # a back end may spare the sums for Value.LOG_Z_TEMPERATURE, and report anything there

# One record for each token that a slot treats specially, in ascending order of token.
ENTRY = np.dtype(
    [
        ("token", "i4"),
        ("bias", "f4"),  # minus infinity bans the token
        ("seen", "i4"),  # uses in prompt and output: the repetition penalty applies while above 0
        ("count", "i4"),  # uses in the output: the frequency and presence penalties
        ("flags", "i4"),
    ]
)
STOPS = 1  # masked while position < min_tokens, unless nothing else is left
EXEMPT = 2  # never tallied

# One record for each row of a step in which processors take part.
EXTRA = np.dtype(
    [
        ("edit_start", "i8"),  # the row's edits are Rows.edit_tokens[edit_start:edit_end], and likewise the values
        ("edit_end", "i8"),
        ("mask", "i8"),  # row of Rows.masks, or NONE
        ("stage", "i8"),  # the Stage that the row has already reached
        ("source", "i8"),  # past Stage.RAW, the row of Rows.processed that holds its logits
        ("may_stop", "i8"),  # ignore min_tokens
    ]
)


class Stage(IntEnum):
    """Points in a step at which a row can leave the kernel for dense processors, and come back."""

    RAW = 0
    EDITED = 1  # after masks, bias, penalties and sparse edits
    SCALED = 2  # after temperature (unless it is last), top_n_sigma and min_p; never reached by a greedy row
    TRUNCATED = 3  # after every rule: only the draw is left
    FINAL = 4  # the probabilities that the draw uses


class Status(IntEnum):
    OK = 0
    SKIPPED = 1  # the row's slot is NONE
    NOT_FINITE = 2  # a raw logit is NaN or plus infinity, masked or not
    EMPTY = 3  # no token is left


class Mode(IntEnum):
    RAW = 0
    TEMPERATURE = 1
    PROCESSED = 2


class Value(IntEnum):
    """Columns of Outcome.values."""

    LOGPROB = 0
    RANK = 1
    SAMPLED_LOGPROB = 2  # under the distribution that was drawn from, whatever the `logprobs_mode`
    LOGIT = 3
    ENTROPY = 4
    LOG_Z = 5
    LOG_Z_TEMPERATURE = 6
