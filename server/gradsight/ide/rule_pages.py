"""The rules' pages, which are the docstrings of the rule files."""

from __future__ import annotations

import inspect
import re

from gradsight.rules.catalog import RULES

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # as in a notebook's traceback
_ERROR_TYPE = re.compile(r"^\W*[\w.]+(Error|Warning)\b", re.IGNORECASE)
GAP = "…"  # stands for the part of a quoted error that varies
MAX_GAP = 12  # words that one gap may stand for
MIN_WORDS = 3  # needed to match, if all of the pasted text is inside a quote
MIN_SHARED = 5  # needed to match, if the pasted text has other words too
SAFETY = (
    "A fix is `safe` if it keeps the values and gradients that your formulas describe, and `unsafe` if it\n"
    "makes a choice for you. `check --fix` applies only safe ones, unless you add `--unsafe-fixes`.\n"
)


def page(rule: str) -> str:
    """In Markdown, with its heading. Raises KeyError for a name that is no rule's."""
    text = body(rule)
    return f"# {rule}\n\n{text}" + (f"\n{SAFETY}" if "safe" in text else "")


def body(rule: str) -> str:
    return inspect.cleandoc(RULES[rule].page) + "\n"


def summaries() -> dict[str, str]:
    """Each rule's first sentence, by its name."""
    return {rule: " ".join(body(rule).partition("\n\n")[0].split()) for rule in RULES}


def index() -> str:
    """The list of rules, in Markdown."""
    return "# Rules\n\n" + "".join(f"- `{rule}`: {summary}\n" for rule, summary in summaries().items())


def rules_for(text: str) -> list[str]:
    """The rule of that name, however it is spelt, or else those that explain that error."""
    name = "-".join(text.lower().replace("_", " ").split()).strip("[]")
    return [name] if name in RULES else rules_for_error(text)


def rules_for_error(text: str) -> list[str]:
    """The rules that explain an error, best first. `text` is a traceback, a message, or part of one."""
    pasted = _words(_ERROR_TYPE.sub("", _COLOUR.sub("", text).replace(GAP, " ")))
    scores = {
        rule: max((_score(_words(quote), pasted) for quote in RULES[rule].explains), default=0)
        for rule in RULES
    }
    return sorted((rule for rule in RULES if scores[rule]), key=lambda rule: -scores[rule])


def _words(text: str) -> list[str]:
    """The words, without case or punctuation, which pasting and shells may change. Every number becomes 0."""
    return re.findall(rf"[a-z0-9]+|{GAP}", re.sub(r"\d+", "0", text.lower()))


def _score(quote: list[str], pasted: list[str]) -> int:
    """How many words they share. The pasted text may start or stop in the middle of the quote."""
    whole = len(quote) - quote.count(GAP)
    starts = [(0, at) for at, word in enumerate(pasted) if word == quote[0]]
    starts += [(at, 0) for at, word in enumerate(quote) if word in (GAP, *pasted[:1])]
    shared = max((_shared(quote[i:], pasted, j) for i, j in starts), default=0)
    is_part = shared >= MIN_SHARED or shared == len(pasted) >= MIN_WORDS
    return shared if shared == whole or is_part else 0


def _shared(quote: list[str], pasted: list[str], start: int) -> int:
    """The number of words that match until either list ends. Negative if there is a mismatch first."""
    for index, word in enumerate(quote):
        at = start + index
        if at >= len(pasted):
            return index
        if word == GAP:
            ends = range(at, at + MAX_GAP + 1)
            rest = max(_shared(quote[index + 1 :], pasted, end) for end in ends)
            return index + rest if rest >= 0 else -1
        if word != pasted[at]:
            return -1
    return len(quote)
