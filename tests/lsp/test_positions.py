"""Position conversion, against Python's own codecs."""

import re
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from lsprotocol import types

from gradsight.lsp.positions import Lines
from gradsight.syntax.files import SourceFile
from gradsight.syntax.text import Position
from lsp_editor import CODECS

seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)
texts = st.text("a \t\r\n\f\v\x1c\x85\u2028\u2029é漢😀\u0301\ufeff", max_size=30)
encodings = st.sampled_from(list(CODECS))
anywhere = st.builds(types.Position, st.integers(0, 8), st.integers(0, 40))


def as_the_editor_counts(before, encoding):
    codec, unit = CODECS[encoding]
    lines = re.split(r"\r\n|\r|\n", before)
    return Position(len(lines), len(lines[-1]) + 1), types.Position(
        len(lines) - 1, len(lines[-1].encode(codec)) // unit
    )


def offsets(text):
    """No position lies inside a CRLF."""
    return [n for n in range(len(text) + 1) if not (text[:n].endswith("\r") and text[n:].startswith("\n"))]


@seeded
@given(texts, encodings)
def test_every_position_converts_both_ways(text, encoding):
    lines = Lines(text, encoding)
    for offset in offsets(text):
        ours, theirs = as_the_editor_counts(text[:offset], encoding)
        assert (lines.to_client(ours), lines.from_client(theirs)) == (theirs, ours)


@seeded
@given(texts, encodings, anywhere)
def test_a_position_inside_a_character_or_past_the_end_moves_back_to_a_real_one(text, encoding, position):
    lines = Lines(text, encoding)
    real = [as_the_editor_counts(text[:offset], encoding)[1] for offset in offsets(text)]
    earlier = [at for at in real if at.line == position.line and at <= position]
    assert lines.to_client(lines.from_client(position)) == max(
        earlier, default=types.Position(position.line, 0)
    )


@seeded
@given(texts, encodings, texts, st.data())
def test_a_partial_change_replaces_just_its_range(text, encoding, new, data):
    start, end = sorted(data.draw(st.sampled_from(offsets(text))) for _ in range(2))
    span = types.Range(*(as_the_editor_counts(text[:offset], encoding)[1] for offset in (start, end)))
    assert Lines(text, encoding).changed(span, new) == text[:start] + new + text[end:]
    beyond = types.Range(span.start, types.Position(99, 99))
    assert Lines(text, encoding).changed(beyond, new) == text[:start] + new


@seeded
@given(
    st.text("a\f\x85\u2028é漢😀", max_size=8), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), encodings
)
def test_the_parsers_positions_arrive_where_the_editor_has_the_name(noise, newline, is_first, encoding):
    before = ("\ufeff" if is_first else f"# {noise}{newline}\f{newline}") + f"'{noise}'; "
    file = SourceFile(Path("a.py"), before + f"naïve{newline}")
    found = Lines(file.text, encoding).range_of(file.span(file.tree.body[-1]))
    assert found == types.Range(
        *(as_the_editor_counts(text, encoding)[1] for text in (before, before + "naïve"))
    )
