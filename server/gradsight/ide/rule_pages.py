"""The rules' pages, which are the docstrings of the rule files."""

from __future__ import annotations

import inspect
import re

from gradsight.rules.catalog import RULES

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # as in a notebook's traceback
MIN_WORDS = 3


def page(rule: str) -> str:
    """In Markdown, with its heading. Raises KeyError for a name that is no rule's."""
    return f"# {rule}\n\n{body(rule)}"


def body(rule: str) -> str:
    return inspect.cleandoc(RULES[rule].page) + "\n"


def summaries() -> dict[str, str]:
    """Each rule's first sentence, by its name."""
    return {rule: " ".join(body(rule).partition("\n\n")[0].split()) for rule in RULES}


def index() -> str:
    """The list of rules, in Markdown."""
    return "# Rules\n\n" + "".join(f"- `{rule}`: {summary}\n" for rule, summary in summaries().items())


def rules_for_error(text: str) -> list[str]:
    """The rules that explain an error, best first. `text` is a traceback, a message, or part of one."""
    pasted = _words(_COLOUR.sub("", text))
    scores = {
        rule: max((_score(quote, pasted) for quote in RULES[rule].explains), default=0) for rule in RULES
    }
    return sorted((rule for rule in RULES if scores[rule]), key=lambda rule: -scores[rule])


def _words(text: str) -> str:
    """Without case, punctuation and line breaks, which pasting and shells change."""
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "


def _score(quote: str, pasted: str) -> int:
    parts = [_words(part) for part in quote.split("…") if part.strip()]
    if all(part in pasted for part in parts):
        return sum(len(part) for part in parts)
    pasted = re.sub(r"^ \w+(error|warning) ", " ", pasted)
    return len(pasted) if len(pasted.split()) >= MIN_WORDS and pasted in _words(quote) else 0
