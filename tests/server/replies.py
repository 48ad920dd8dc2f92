"""Reading replies, and making the tiny model say things."""

from collections import defaultdict

import pytest

from tests.engine.tiny import make_tokenizer

encode = make_tokenizer().encode


def saying(*pieces):
    """Fields that force the tiny model to write these pieces of text or token ids, and no more."""
    tokens = [token for piece in pieces for token in (encode(piece) if isinstance(piece, str) else [piece])]
    return {"processors": {"script": {"tokens": tokens}}, "max_tokens": len(tokens)}


def only(reply):
    (choice,) = reply["choices"]
    return choice


def joined(chunks):
    """The choices that a client builds from a stream: texts and lists grow, and anything else is replaced."""
    choices = defaultdict(dict)
    for chunk in chunks:
        for choice in chunk["choices"]:
            assert not choices[choice["index"]].get("finish_reason"), "a chunk came after the choice's last"
            _grow(choices[choice["index"]], {"message" if k == "delta" else k: v for k, v in choice.items()})
    return [choices[index] for index in sorted(choices)]


def _grow(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _grow(whole.setdefault(key, {}), value)
        else:
            whole[key] = whole[key] + value if isinstance(whole.get(key), str | list) else value


def rounded(value):
    """The same JSON, but equal to what differs only by the model's batch-dependent rounding."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value
