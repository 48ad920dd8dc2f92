"""The built-in processors."""

from logitsmith.contracts import Processor
from logitsmith.processors.golden_tokens import GoldenTokens
from logitsmith.processors.grammar.processor import Structured
from logitsmith.processors.phrases.banned_phrases import BannedPhrases
from logitsmith.processors.repetition.dry import Dry
from logitsmith.processors.repetition.no_repeat_ngram import NoRepeatNgram
from logitsmith.processors.thinking.budget import ThinkingBudget

# In the order in which they run. A request's `bad_words` come before them all, and plug-ins after.
BUILT_INS: tuple[type[Processor], ...] = (BannedPhrases, Dry, NoRepeatNgram, Structured, ThinkingBudget, GoldenTokens)
