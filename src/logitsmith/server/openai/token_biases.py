"""llama.cpp's forms of `logit_bias`, and other servers' ways to ban tokens."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.params import limits
from logitsmith.params.errors import refusal
from logitsmith.params.turns import give_way
from logitsmith.server.openai.sampling_fields import SamplingFields

_MOST_CHARACTERS = 2**16  # of all the texts in `logit_bias`, and of `custom_token_bans`
_LARGEST_BIAS = 1e30  # a sum of many stays finite, and is then clamped like any other bias


def read_bias_pairs(fields: SamplingFields, vocabulary: Vocabulary | None) -> None:
    """Make an object of `[token, bias]` pairs, whose biases add up. False is a ban, in an object too."""
    given = fields.given.get("logit_bias")
    if isinstance(given, dict) and (banned := [key for key, bias in given.items() if bias is False]):
        fields.given["logit_bias"] = {key: bias for key, bias in given.items() if bias is not False}
        ban_tokens(fields, "logit_bias", banned)
    elif isinstance(given, list):
        del fields.given["logit_bias"]  # so that a fault in the pairs is not reported twice
        fields.given["logit_bias"], banned = _biases_and_bans(given, vocabulary)
        ban_tokens(fields, "logit_bias", banned)


def ban_tokens(fields: SamplingFields, name: str, given: Any) -> None:
    """Add tokens to `bad_words_ids`. They are a list, or one text with commas between them."""
    is_text = isinstance(given, str) and len(given) <= _MOST_CHARACTERS
    tokens = given.replace(",", " ").split() if is_text else given
    if not isinstance(tokens, list) or len(tokens) > limits.MAX_BAD_WORDS:
        raise refusal(name, given, f"must be a list of at most {limits.MAX_BAD_WORDS:,} token ids")
    words, earlier = [[_token_id(name, token)] for token in tokens], fields.given.get("bad_words_ids")
    if not words:
        return
    if earlier is None:
        fields.names.aliases["bad_words_ids"] = name
    elif not isinstance(earlier, list):
        raise refusal("bad_words_ids", earlier, f"must be a list when {name} is given too")
    # SillyTavern sends each ban under two names, and they must not count twice toward the limit.
    singles = {word[0] for word in (earlier or [])[: limits.MAX_BAD_WORDS] if _is_single(word)}
    fields.given["bad_words_ids"] = [*(earlier or []), *(word for word in words if word[0] not in singles)]


def ban_eos(fields: SamplingFields, vocabulary: Vocabulary | None) -> None:
    if vocabulary is None:
        raise refusal("ban_eos_token", True, "needs the model's vocabulary (see bad_words_ids and min_tokens)")
    ban_tokens(fields, "ban_eos_token", list(vocabulary.eos_token_ids))


def _biases_and_bans(pairs: list[Any], vocabulary: Vocabulary | None) -> tuple[dict[int, float], list[int]]:
    biases, banned = defaultdict[int, float](float), {}
    for token, bias in _by_token(pairs, vocabulary):
        if bias is False:
            banned[token] = True
        else:
            biases[token] += max(min(bias, _LARGEST_BIAS), -_LARGEST_BIAS)
    return dict(biases), list(banned)


def _by_token(pairs: list[Any], vocabulary: Vocabulary | None) -> Iterator[tuple[int, Any]]:
    """A text's bias goes to each of its tokens."""
    characters = 0
    for pair in pairs:
        give_way()
        if not isinstance(pair, list) or len(pair) != 2 or not (pair[1] is False or type(pair[1]) in (int, float)):
            allowed = "must be an object, or a list of pairs [token id or text, number or false]"
            raise refusal("logit_bias", pair, allowed)
        key, bias = pair
        if not isinstance(key, str):
            yield _token_id("logit_bias", key), bias
        elif (characters := characters + len(key) + 1) > _MOST_CHARACTERS:
            raise refusal("logit_bias", key, f"must hold at most {_MOST_CHARACTERS:,} characters of text in all")
        else:
            yield from ((token, bias) for token in _tokens_of(key, vocabulary))


def _tokens_of(text: str, vocabulary: Vocabulary | None) -> list[int]:
    if vocabulary is None:
        raise refusal("logit_bias", text, "must hold token ids, since text needs the model's vocabulary")
    try:
        return vocabulary.encode(text)
    except (TypeError, ValueError):  # as for half of a surrogate pair
        raise refusal("logit_bias", text, "must hold only text that the tokenizer can encode") from None


def _token_id(name: str, given: Any) -> int:
    is_digits = isinstance(given, str) and given.isascii() and given.isdigit() and len(given) <= 10
    token = int(given) if is_digits else given
    if type(token) is not int or not 0 <= token <= limits.MAX_COUNT:
        raise refusal(name, given, f"must be token ids from 0 to {limits.MAX_COUNT:,}")
    return token


def _is_single(word: Any) -> bool:
    return isinstance(word, list) and len(word) == 1 and isinstance(word[0], int)
