"""Tries each of transformers' processor classes. `python -m tests.plugins.transformers_table` rewrites the table."""

import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from logitsmith import Sampler, SamplingParams
from logitsmith.batch import from_transformers
from tests import manual

PAGE = "docs/transformers-processors.md"
TABLE = re.compile(r"^\| Class in transformers (\S+) \|.*\n\|-.*\n((?:\|.*\n)*)", re.MULTILINE)
SIZE, EOS, STEPS = 64, [2, 3], 8
PROMPTS = {"a": [5, 9, 5, 9, 5], "b": [7]}
TEMPERATURE, TOP_K = 0.7, 48
SYNTH_ID = {"ngram_len": 3, "keys": [7, 8, 9], "sampling_table_size": 4096, "sampling_table_seed": 0}
SYNTH_ID |= {"context_history_size": 64}

# What a request gives.
CONFIGS = {
    "AlternatingCodebooksLogitsProcessor": {"semantic_vocab_size": 8, "codebook_size": 16},
    "BarkEosPrioritizerLogitsProcessor": {"min_eos_p": 0.01},
    "EncoderNoRepeatNGramLogitsProcessor": {"encoder_ngram_size": 1},
    "EncoderRepetitionPenaltyLogitsProcessor": {"penalty": 2.0},
    "EpsilonLogitsWarper": {"epsilon": 0.05},
    "EtaLogitsWarper": {"epsilon": 0.05},
    "ExponentialDecayLengthPenalty": {"exponential_decay_length_penalty": [2, 1.5]},
    "ForcedBOSTokenLogitsProcessor": {"bos_token_id": 4},
    "ForcedEOSTokenLogitsProcessor": {"max_length": 8},
    "InfNanRemoveLogitsProcessor": {},
    "LogitNormalization": {},
    "MinLengthLogitsProcessor": {"min_length": 7},
    "MinNewTokensLengthLogitsProcessor": {"min_new_tokens": 5},
    "MinPLogitsWarper": {"min_p": 0.2},
    "NoBadWordsLogitsProcessor": {"bad_words_ids": [[9], [5, 7], [2]]},
    "NoRepeatNGramLogitsProcessor": {"ngram_size": 2},
    "PrefixConstrainedLogitsProcessor": {},
    "RepetitionPenaltyLogitsProcessor": {"penalty": 1.5},
    "SequenceBiasLogitsProcessor": {"sequence_bias": [[[9], -2.0], [[5, 7], 3.0]]},
    "SuppressTokensAtBeginLogitsProcessor": {"begin_suppress_tokens": [5, 9]},
    "SuppressTokensLogitsProcessor": {"suppress_tokens": [5, 9]},
    "SynthIDTextWatermarkLogitsProcessor": SYNTH_ID,
    "TemperatureLogitsWarper": {"temperature": 2.0},
    "TopHLogitsWarper": {"top_h": 0.6},
    "TopKLogitsWarper": {"top_k": 3},
    "TopPLogitsWarper": {"top_p": 0.8},
    "TypicalLogitsWarper": {"mass": 0.7},
    "UnlimitedOcrSlidingWindowNoRepeatNgramLogitsProcessor": {"ngram_size": 2, "window_size": 5},
    "VibeVoiceTokenConstraintProcessor": {"valid_token_ids": [5, 7, 9]},
    "WatermarkLogitsProcessor": {"seeding_scheme": "selfhash", "context_width": 1},
    "WhisperTimeStampLogitsProcessor": {},
}
# What the operator must give.
FIXED = {
    "EncoderNoRepeatNGramLogitsProcessor": {"encoder_input_ids": torch.tensor([[5, 9]])},
    "EncoderRepetitionPenaltyLogitsProcessor": {"encoder_input_ids": torch.tensor([[5, 9]])},
    "PrefixConstrainedLogitsProcessor": {"prefix_allowed_tokens_fn": lambda batch, ids: [5, 7, 10 + len(ids)]},
    "WhisperTimeStampLogitsProcessor": {"generate_config": SimpleNamespace(no_timestamps_token_id=40, eos_token_id=30)},
}
KEEP_THE_DISTRIBUTION = ("InfNanRemoveLogitsProcessor", "LogitNormalization")


def installed():
    """Every `LogitsProcessor` class by name, with those that single models keep beside their own generation code."""
    root = Path(transformers.__file__).parent
    paths = [root / "generation/logits_process.py", *root.glob("models/*/generation_*.py")]
    classes = {}
    for path in paths:
        if re.search(r"^class \w+\(\w*LogitsProcessor\)", path.read_text(encoding="utf-8"), re.MULTILINE):
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            own = {name: cls for name, cls in vars(module).items() if isinstance(cls, type)}
            classes |= {name: cls for name, cls in own.items() if transformers.LogitsProcessor in cls.__mro__[1:]}
    return dict(sorted(classes.items()))


def built_directly(cls, prompt):
    """The instance that a user of `generate` would make for this prompt."""
    known = {"eos_token_id": EOS, "device": "cpu", "vocab_size": SIZE, "num_beams": 1}
    known |= dict.fromkeys(
        ("prompt_length_to_skip", "input_ids_seq_length", "input_start_len", "begin_index"), len(prompt)
    )
    arguments = {name: value for name, value in known.items() if name in inspect.signature(cls).parameters}
    return cls(**arguments, **CONFIGS[cls.__name__], **FIXED.get(cls.__name__, {}))


def logits_at(position):
    logits = torch.randn(3, SIZE, generator=torch.Generator().manual_seed(position))
    logits[:, [2, 5, 7, 9]] += 3  # so that repeats, and the tokens that the configs name, are likely
    return logits


def compare(cls, processor, config):
    """Hold a mixed batch to transformers' result for each request alone. Returns whether that changed anything."""
    sampler = Sampler(SIZE, eos_token_ids=EOS, processors=[processor])
    plain = SamplingParams(temperature=TEMPERATURE, top_k=TOP_K, seed=1)
    warpers = [transformers.TemperatureLogitsWarper(TEMPERATURE), transformers.TopKLogitsWarper(TOP_K)]
    unchanged, ids = transformers.LogitsProcessorList(warpers), {"plain": [4]}
    references = {"plain": unchanged}
    sampler.add("plain", plain, prompt_ids=ids["plain"])
    for name, prompt in PROMPTS.items():
        own = built_directly(cls, prompt)
        references[name] = transformers.LogitsProcessorList([*warpers, own] if is_late(cls) else [own, *warpers])
        ids[name] = list(prompt)
        sampler.add(name, plain.replace(processors={"it": config}), prompt_ids=prompt)
    has_changed = False
    for position in range(STEPS):
        disturb(sampler, position, ids)
        logits, names = logits_at(position), sorted(ids, reverse=position % 2)
        for name, row, ours in zip(names, logits, sampler.probabilities(logits, names), strict=True):
            given = torch.tensor([ids[name]]), row[None]
            expected = references[name](given[0], given[1].clone())[0].softmax(0)
            assert torch.allclose(ours, expected, atol=1e-5, rtol=1e-4), (cls.__name__, name, position)
            has_changed |= not torch.allclose(expected, unchanged(*given)[0].softmax(0), atol=1e-4)
        for name, token in zip(names, sampler.step(logits, names).token_ids.tolist(), strict=True):
            ids[name].append(token)
    return has_changed


def is_late(cls):
    """Whether `generate` runs it after the temperature and top-k."""
    return bool(re.search(r"(?<!Temperature)LogitsWarper|Watermark|Normalization", cls.__name__))


def disturb(sampler, position, ids):
    """Everything that a host may do to a request without changing its tokens."""
    if position == 1:
        sampler.step(logits_at(99), ["a"], drafts={"a": [5, 9]})
    elif position in (3, 6):
        for name in PROMPTS:
            saved = sampler.snapshot(name)
            sampler.remove(name)
            sampler.restore(name, saved)
    elif position == 5:
        sampler.rewind("a", 2)
        sampler.step(logits_at(99)[:1], ["a"], commit=False)
        sampler.commit(["a"], [ids["a"][-2:]])


def row_for(cls):
    name, fixed = cls.__name__, FIXED.get(cls.__name__, {})
    try:
        processor = from_transformers(cls, name="it", **fixed)
    except TypeError as error:
        return f"| `{name}` | Refused: {str(error).partition(': ')[2]} | |"
    assert compare(cls, processor, CONFIGS[name]) == (name not in KEEP_THE_DISTRIBUTION), name
    here = "Runs after truncation" if processor.after_truncation else "Runs"
    here += "".join(f", if you fix `{each}`" for each in fixed)
    settable = ", ".join(f"`{each}`" for each in processor.Config.model_fields)
    return f"| `{name}` | {here} | {settable or 'Nothing'} |"


def on_the_page():
    """The version of transformers that the page's table was made with, and its rows by class."""
    version, rows = TABLE.search(manual.page(PAGE)).groups()
    return version, {row.split("`")[1]: row for row in rows.splitlines()}


if __name__ == "__main__":
    head = f"| Class in transformers {transformers.__version__} | Here | A request may set |\n|---|---|---|\n"
    table = head + "".join(f"{row_for(cls)}\n" for cls in installed().values())
    (manual.ROOT / PAGE).write_text(TABLE.sub(lambda _: table, manual.page(PAGE)), encoding="utf-8")
