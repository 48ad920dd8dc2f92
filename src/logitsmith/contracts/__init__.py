"""What a processor is, what it may see, and what it may ask for."""

from logitsmith.contracts.detail import TokenDetail
from logitsmith.contracts.drawn_token import DrawnToken
from logitsmith.contracts.edits import Edits
from logitsmith.contracts.history import History
from logitsmith.contracts.processor import DenseProcessor, DenseRow, Processor
from logitsmith.contracts.tokenizers import ByteTokenizer
from logitsmith.contracts.vocabulary import Vocabulary

__all__ = [
    "ByteTokenizer",
    "DenseProcessor",
    "DenseRow",
    "DrawnToken",
    "Edits",
    "History",
    "Processor",
    "TokenDetail",
    "Vocabulary",
]
