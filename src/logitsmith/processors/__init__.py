"""The built-in processors."""

from logitsmith.contracts import Processor
from logitsmith.processors.feedback.adaptive_p import AdaptiveP
from logitsmith.processors.feedback.confidence_stop import ConfidenceStop
from logitsmith.processors.feedback.mirostat import LateMirostat, Mirostat
from logitsmith.processors.feedback.search_terms import SearchTerms
from logitsmith.processors.golden_tokens import GoldenTokens
from logitsmith.processors.grammar.finishing import Finishing
from logitsmith.processors.grammar.processor import Structured
from logitsmith.processors.phrases.banned_phrases import BannedPhrases
from logitsmith.processors.repetition.dry import Dry
from logitsmith.processors.repetition.loop_detection import LoopDetection
from logitsmith.processors.repetition.no_repeat_ngram import NoRepeatNgram
from logitsmith.processors.thinking.after_thinking import AfterThinking
from logitsmith.processors.thinking.budget import ThinkingBudget

# In the order in which they run. A request's `bad_words` come before them all, and plug-ins after.
# The first preference wins, so a budget that runs out cannot start a loop's closing phrase again.
BUILT_INS: tuple[type[Processor], ...] = (
    *(BannedPhrases, Dry, NoRepeatNgram, Structured, Finishing, LoopDetection, ThinkingBudget, AfterThinking),
    *(Mirostat, LateMirostat, AdaptiveP, ConfidenceStop, SearchTerms, GoldenTokens),
)
# No other processor may be named as one of these is. The other built-ins' names were free in a release, and stay so.
NAME_HOLDERS = (BannedPhrases, Dry, NoRepeatNgram, Structured, ThinkingBudget, GoldenTokens)
