"""Small real tokenizers whose tokens fall awkwardly, and a way to ask what a sampler allows."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from logitsmith import Sampler, SamplingParams

SPECIAL = ["<eos>", "<eot>", "<pad>"]
WORDS = [
    *("ab", "ok", "ba", "bad", "BAD", " bad", "ad", "adb", "abadabadabad", "ss", "ß", "SS", "é", "É", "日", "本", "aé"),
    *('"}', '{"', "  ", "think", "</", ".</", "></", ">\n", ">{", "Done"),
]
HALVES = [b"a\xc3", b"\xa9a", b"\xa9\xc3", b"\xe6\x97", b"\x97\xa5", b"\xa5\xe6\x9c", b"\xf0\x9f", b"\x98\x80b"]


def byte_level():
    """Token b is byte b. Longer tokens follow, some of which start or end inside a character."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    pieces = letters + ["".join(letters[byte] for byte in data) for data in (*map(str.encode, WORDS), *HALVES)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken("<tool>", special=False), AddedToken("naïve", special=False)])
    return tokenizer


def sentence_piece():
    """As Llama 2's: a space is `▁`, one is put before the text, and other characters fall back to `<0xAB>` bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [word.replace(" ", "▁") for word in (*" abdo<>", *WORDS)]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), *((piece, -1.0) for piece in pieces)], 0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", *SPECIAL])
    return tokenizer


class Toy:
    """A sampler with padded logits and two EOS ids. Tokens may be given by their text or bytes."""

    def __init__(self, tokenizer=None):
        self.tokenizer = tokenizer or byte_level()
        self.eos = [self.tokenizer.token_to_id(token) for token in SPECIAL[:2]]
        self.size = self.tokenizer.get_vocab_size() + 3
        self.sampler = Sampler(self.size, eos_token_ids=self.eos, tokenizer=self.tokenizer)
        self.bytes = self.sampler.vocabulary.token_bytes
        self.known = {token for token, data in enumerate(self.bytes) if data}
        self._ids = {data: token for token, data in enumerate(self.bytes)}

    def ids(self, *tokens):
        return [t if isinstance(t, int) else self._ids[t.encode() if isinstance(t, str) else t] for t in tokens]

    def text(self, token_ids):
        return b"".join(self.bytes[token] for token in token_ids).decode(errors="replace")

    def start(self, output=(), prompt=(), request="a", **fields):
        self.sampler.remove(request)
        prompt_ids = self.sampler.vocabulary.encode(prompt) if isinstance(prompt, str) else self.ids(*prompt)
        self.sampler.add(request, SamplingParams(**fields), prompt_ids=prompt_ids, output_ids=self.ids(*output))

    def allowed(self, request="a"):
        return set(self.sampler.probabilities(torch.zeros(1, self.size), [request])[0].nonzero().flatten().tolist())

    def allows(self, *tokens):
        return set(self.ids(*tokens)) <= self.allowed()

    def allows_only(self, *tokens):
        return set(self.ids(*tokens)) == self.allowed()

    def step(self, likes=()):
        """Sample from logits that rank `likes` in order, far above the rest."""
        logits = torch.zeros(1, self.size)
        for rank, token in enumerate(self.ids(*likes)):
            logits[0, token] = 1000 - 100 * rank
        return self.sampler.step(logits, ["a"])

    def run(self, count, likes=()):
        """The text of up to `count` steps, to the first EOS."""
        tokens = []
        while len(tokens) < count and not set(tokens[-1:]) & set(self.eos):
            step = self.step(likes)
            assert not step.errors
            tokens += step.token_ids.tolist()
        return self.text(tokens)
