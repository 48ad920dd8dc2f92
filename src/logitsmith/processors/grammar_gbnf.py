"""GBNF as Lark. llguidance's converter does the work, once the text is in a form that it reads correctly."""

import json
import re
import sys

from logitsmith.params import limits

_RENAMED = "-as-given"
_PART = re.compile(
    r'"(?P<literal>(?:\\.|[^"\\])*+)(?P<quote>")?|\[(?P<members>(?:\\.|[^\]\\])*+)(?P<bracket>\])?'
    r"|(?P<repeat>[*+?}])(?=\s*+[)#])|#[^\r\n]*|::=|\.|[\w-]+",
    re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '"\\[]'}
_ANYTHING = f"[\\x00-{chr(sys.maxunicode)}]"  # a regex's dot would leave out the newline


def lark_of(gbnf: str) -> str:
    """Raises ValueError for what is not GBNF.

    The converter joins every rule without recursion into one terminal, except the root, which it calls `start`.
    Terminals match greedily, so as the root `[a-z]+ "s"` could never end. Under a new root it means what it says.
    """
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(f"{_PART.sub(_respelled, gbnf)}\nroot ::= root{_RENAMED}\n")
    except Exception as error:  # its parser raises plain Exception, and RecursionError
        raise ValueError(str(error).replace(_RENAMED, "")) from None


def check_size(gbnf: str) -> None:
    """Converting takes quadratic time."""
    if (rules := sum(part[0] == "::=" for part in _PART.finditer(gbnf))) > limits.MAX_GBNF_RULES:
        raise ValueError(f"GBNF must have at most {limits.MAX_GBNF_RULES:,} rules, not {rules:,}; Lark may have more")


def _respelled(part: re.Match[str]) -> str:
    if part["quote"]:
        return _literal("".join(map(_decoded, re.findall(_CHARACTER, part["literal"], re.DOTALL))))
    if part["bracket"]:
        return _class(part["members"])
    if part["repeat"]:  # or the converter would write `(a+)?` as `a+?`
        return part[0] + ' ""'
    return _ANYTHING if part[0] == "." else part[0] + _RENAMED * (part[0] in ("root", "start"))


def _literal(text: str) -> str:
    """Lark's strings are JSON's, but the converter garbles `\\u00XX`. So most control characters become classes."""
    pieces = re.split("([\x00-\x08\x0b\x0c\x0e-\x1f\x7f])", text)
    spelled = [
        f"[{_member(it)}]" if at % 2 else json.dumps(it, ensure_ascii=False) for at, it in enumerate(pieces) if it
    ]
    return spelled[0] if len(spelled) == 1 else f"({' '.join(spelled)})"


def _class(members: str) -> str:
    """It becomes a regex, in which `&&`, `--` and `~~` would be operators."""
    ranges = _MEMBER.findall(members.removeprefix("^"))
    spelled = ("-".join(_member(_decoded(end)) for end in ends if end) for ends in ranges)
    return "[" + "^" * members.startswith("^") + "".join(spelled) + "]"


def _member(character: str) -> str:
    return character if character.isalnum() or ord(character) > 0xFF else f"\\x{ord(character):02x}"


def _decoded(spelling: str) -> str:
    if len(spelling) == 1:
        return spelling
    if len(spelling) > 2 and (code := int(spelling[2:], 16)) <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF:
        return chr(code)
    if spelling[1:] not in _ESCAPES:
        raise ValueError(f"{spelling} is not the escape of a character")
    return _ESCAPES[spelling[1:]]
