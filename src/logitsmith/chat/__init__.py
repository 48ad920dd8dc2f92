"""Tool calls and thinking in a chat: how they are asked of a model, held to a grammar, and read back."""

from logitsmith.chat.reading.reply import ReplyFormat, ReplyReader
from logitsmith.chat.turn import TURN_KEYS, Turn

__all__ = ["TURN_KEYS", "ReplyFormat", "ReplyReader", "Turn"]
