"""Random small grammars, and a plain recogniser for them that shares no code with the product.

An expression is a tuple: ("text", str), ("class", characters, negated), ("rule", name), ("sequence", items),
("choice", items) or ("repeat", item, least, most). A grammar is a dict of them, by name.
"""

from functools import cache

LETTERS = "ab(\néè日"  # two of them start with the same byte
REPEATS = [(0, None), (0, None), (1, None), (1, None), (0, 1), (0, 1), (2, 2), (0, 2), (1, 3), (2, None), (0, 0)]


def random_grammar(chance):
    names = ["root", "one", "two", "three"][: chance.randint(1, 4)]
    letters = chance.sample(LETTERS, chance.randint(2, 4))

    def several(kind, depth, least=2):
        return kind, tuple(expression(depth - 1) for _ in range(chance.randint(least, 3)))

    def expression(depth):
        kind = chance.choice(["text", "text", "class", "rule", "rule"] + ["sequence", "repeat", "choice"] * 2 * depth)
        if kind == "text":
            return kind, "".join(chance.choices(letters, k=chance.choice([0, 1, 1, 1, 2, 2, 3])))
        if kind == "class":
            return kind, "".join(chance.sample(letters, chance.choice([0, *[1, 2] * 8]))), chance.random() < 0.2
        if kind == "rule":
            return kind, chance.choice(names)
        if kind == "repeat":
            return kind, expression(depth - 1), *chance.choice(REPEATS)
        return several(kind, depth)

    return {name: several("choice", chance.randint(2, 3), least=1) for name in names}


def random_markup(chance):
    """Runs of characters among nested repeats, where one run can often touch the next."""
    letters = chance.sample("ab\néè", 3)

    def run():
        first, rest = (("class", "".join(chance.sample(letters, chance.randint(1, 2))), False) for _ in range(2))
        loop = "repeat", rest, chance.choice([0, 1, 1, 1, 2]), chance.choice([None, None, None, 3])
        return ("sequence", (first, loop)) if chance.random() < 0.2 else loop

    def expression(depth):
        if not depth:
            return chance.choice([("rule", "node")] * 3 + [("text", chance.choice(LETTERS)), run()])
        if chance.random() < 0.5:
            return "repeat", expression(depth - 1), *chance.choice(REPEATS[:-1])
        items = expression(depth - 1), expression(chance.randrange(depth))
        return chance.choice(["sequence", "choice"]), tuple(chance.sample(items, 2))

    nested = "sequence", (("text", "("), ("rule", "root"), ("text", "日"))
    return {"root": ("choice", (expression(chance.randint(1, 3)),)), "node": ("choice", (run(), nested))}


def random_language(chance):
    """Rules that mostly open with a text and share their words and gaps, so that it matters where a rule was used."""
    letters = chance.sample(LETTERS, chance.randint(4, 7))
    names, words = ["root", "one", "two", "three"][: chance.randint(2, 4)], ["word", "gap"]

    def text():
        return "text", "".join(chance.choices(letters, k=chance.choice([1, 1, 1, 2, 3])))

    def word():
        run = "repeat", ("class", "".join(chance.sample(letters, 2)), False), *chance.choice(REPEATS)
        return chance.choice([run, ("sequence", (text(), run)), ("choice", (text(), text(), ("text", "")))])

    def item(depth):
        if depth and chance.random() < 0.2:
            return "repeat", sequence(depth - 1), *chance.choice(REPEATS)
        return chance.choice([text(), ("rule", chance.choice(words)), ("rule", chance.choice(names))])

    def sequence(depth):
        opening = [text()] if chance.random() < 0.6 else []
        return "sequence", (*opening, *(item(depth) for _ in range(chance.randint(1, 3))))

    rules = {name: ("choice", (*(sequence(1) for _ in range(chance.randint(1, 2))), item(0))) for name in names}
    return rules | {name: ("choice", (word(),)) for name in words}


def gbnf_of(grammar):
    return "".join(f"{name} ::= {_spelled(expression)[1:-1]}\n" for name, expression in grammar.items())


def _spelled(expression):
    match expression:
        case "text", text:
            return '"' + text.replace("\n", r"\n") + '"'
        case "class", characters, negated:
            members = characters.replace("\n", r"\n") or "z-a"  # a range that runs backwards holds nothing
            return f"[^{members}]" if negated else f"[{members}]"
        case "rule", name:
            return name
        case "repeat", item, least, most:
            short = {(0, None): "*", (1, None): "+", (0, 1): "?", (2, 2): "{2}"}
            return _spelled(item) + short.get((least, most), f"{{{least},{'' if most is None else most}}}")
    return "(" + (" | " if expression[0] == "choice" else " ").join(map(_spelled, expression[1])) + ")"


class Recogniser:
    """Earley's algorithm, a character at a time. An item is (symbol, production, dot, origin)."""

    def __init__(self, grammar):
        self._productions = {}
        self._add(("rule", "root"), grammar)
        self._productive = set()
        while more := [s for s in self._productions if s not in self._productive and self._finishing(s)]:
            self._productive.update(more)
        if ("rule", "root") not in self._productive:
            self._keep_endless_productions()
        self._row = cache(self._items_after)

    def is_prefix(self, text):
        """Whether some text of the language starts with it."""
        return bool(self._row(text))

    def accepts(self, text):
        return any(
            (symbol, dot, origin) == (("rule", "root"), len(production), 0)
            for symbol, production, dot, origin in self._row(text)
        )

    def _add(self, symbol, grammar):
        if symbol in self._productions or symbol[0] == "class":
            return
        match symbol:
            case "text", text:
                productions = [tuple(("class", character, False) for character in text)]
            case "rule", name:
                productions = [(grammar[name],)]
            case "sequence", items:
                productions = [items]
            case "choice", items:
                productions = [(item,) for item in items]
            case "repeat", item, least, None:
                productions = [(item,) * least, (symbol, item)]
            case "repeat", item, least, most:
                productions = [(item,) * count for count in range(least, most + 1)]
        self._productions[symbol] = productions
        for production in productions:
            for part in production:
                self._add(part, grammar)

    def _fits(self, part):
        return bool(part[1] or part[2]) if part[0] == "class" else part in self._productive

    def _finishing(self, symbol):
        """The productions that some text fits."""
        return [production for production in self._productions[symbol] if all(map(self._fits, production))]

    def _keep_endless_productions(self):
        """A symbol goes on for ever if it can take a run of text for each symbol that never ends."""
        with_text = {part for each in self._productions.values() for p in each for part in p if part[0] == "class"}
        for _ in self._productions:
            with_text |= {s for s in self._productions if any(with_text.intersection(p) for p in self._finishing(s))}
        for productions in self._productions.values():
            for number, production in enumerate(productions):
                stuck = [index for index, part in enumerate(production) if not self._fits(part)]
                productions[number] = production[: stuck[0] + 1] if stuck else production
        runs = {symbol: 0 for symbol in self._productions if symbol not in self._productive}
        ways = [(symbol, p) for symbol in runs for p in self._productions[symbol] if p[-1] in runs]
        for _ in range(len(runs) ** 2):
            before = dict(runs)
            for symbol, (*start, last) in ways:
                runs[symbol] = min(max(runs[symbol], runs[last] + bool(with_text.intersection(start))), len(runs))
            if runs == before:
                break
        self._productive |= {symbol for symbol in runs if runs[symbol] >= len(runs)}

    def _items_after(self, text):
        if not text:
            row = {(("rule", "root"), production, 0, 0) for production in self._finishing(("rule", "root"))}
        else:
            row = {
                (symbol, production, dot + 1, origin)
                for symbol, production, dot, origin in self._row(text[:-1])
                for part in production[dot : dot + 1]
                if part[0] == "class" and (text[-1] in part[1]) != part[2]
            }
        waiting, empty = list(row), set()  # `empty` holds the symbols that have matched no text, here
        for symbol, production, dot, origin in waiting:
            if dot == len(production):
                if origin == len(text):
                    empty.add(symbol)
                earlier = row if origin == len(text) else self._row(text[:origin])
                found = {(s, p, d + 1, o) for s, p, d, o in earlier if p[d : d + 1] == (symbol,)}
            elif (part := production[dot])[0] == "class":
                continue
            else:
                found = {(part, each, 0, len(text)) for each in self._finishing(part)}
                if part in empty:
                    found.add((symbol, production, dot + 1, origin))
            waiting += found - row
            row |= found
        return row
