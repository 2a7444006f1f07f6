"""The disk cache's store gives back what was put, or nothing."""

from __future__ import annotations

import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import gradsight
from gradsight.engine.coverage import Cause, Shortfall
from gradsight.project import cache as store
from gradsight.project.cache import BLOCK_BYTES, FOLDER_VARIABLE, SHARDS, Cache
from gradsight.project.files import Project
from gradsight.syntax.text import Position, Span


@dataclass(frozen=True)
class Sample:
    text: str
    names: frozenset[str] = frozenset()
    shortfalls: tuple[Shortfall, ...] = ()
    counts: dict[Path, int | None] = field(default_factory=dict)


SPAN = Span(Path("/é/\udcff.py"), Position(1, 2), Position(3, 4))
SAMPLE = Sample("loss \ud800", frozenset("ab"), (Shortfall(Cause.CUTOFF, "x", SPAN),), {SPAN.path: None})


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_value_comes_back_by_its_type_and_key(cache_folder):
    Cache(cache_folder).put("key", SAMPLE)
    cache = Cache(cache_folder)
    assert cache.get(Sample, "key") == SAMPLE
    assert cache.get(Sample, "other") is None
    assert cache.get(Shortfall, "key") is None
    assert json.loads(entries(cache_folder)[0].read_text())["value"]["text"] == SAMPLE.text


def test_a_project_has_no_cache_unless_it_is_given_one_and_hands_it_on(tmp_path, cache_folder):
    Project(tmp_path).cache.put("key", SAMPLE)
    assert Project(tmp_path).cache.get(Sample, "key") is None
    assert not cache_folder.exists()
    project = Project(tmp_path, cache=Cache(cache_folder))
    assert project.with_texts({}).cache is Project(tmp_path, earlier=project).cache is project.cache


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(range(256)) * 4,
        lambda content: content.replace(b"loss", b"gain"),
        lambda content: b'{"sha256":"","value":{"text":"gain"}}',
        lambda content: b"[" * 100_000,
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache_folder, damage):
    cache = Cache(cache_folder)
    cache.put("key", SAMPLE)
    (file,) = entries(cache_folder)
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get(Sample, "key") is None
    cache.put("key", SAMPLE)
    assert cache.get(Sample, "key") == SAMPLE


def test_an_entry_under_another_key_is_a_miss(cache_folder):
    cache = Cache(cache_folder)
    cache.put("a", Sample("a"))
    cache.put("b", Sample("b"))
    first, second = entries(cache_folder)
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert (cache.get(Sample, "a"), cache.get(Sample, "b")) == (None, None)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_write_that_fails_keeps_what_was_there_and_leaves_nothing(cache_folder, monkeypatch, code):
    cache = Cache(cache_folder)
    cache.put("key", SAMPLE)
    before, write = entries(cache_folder), Path.write_bytes

    def fail(path, content):
        write(path, content[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    cache.put("key", Sample("new"))
    cache.put("other", Sample("new"))
    assert (cache.get(Sample, "key"), cache.get(Sample, "other")) == (SAMPLE, None)
    assert entries(cache_folder) == before


def test_a_folder_that_cannot_be_made_is_no_cache(tmp_path):
    (tmp_path / "file").write_text("")
    cache = Cache(tmp_path / "file" / "cache")
    cache.put("key", SAMPLE)
    assert cache.get(Sample, "key") is None


def test_it_stays_within_its_size_and_keeps_what_is_used(cache_folder):
    most = SHARDS * 4 * BLOCK_BYTES
    cache = Cache(cache_folder, most)
    cache.put("used", SAMPLE)
    strangers = [shard / "notes.txt" for shard in (cache_folder / "entries").iterdir()]
    strangers[0].write_text("not ours")
    for number in range(600):
        cache.put(str(number), Sample("x" * 3000))
        os.utime(cache._file(Sample, str(number)), (number, number))  # the clock's tick is too coarse
    cache.put("huge", Sample("x" * most))
    assert most // 2 < (len(entries(cache_folder)) - 1) * BLOCK_BYTES <= most
    assert cache.get(Sample, "used") == SAMPLE
    assert cache.get(Sample, "599") and not cache.get(Sample, "0") and not cache.get(Sample, "huge")
    assert strangers[0].exists()


RACER = """
import sys
from gradsight.engine.coverage import Cause, Shortfall
from gradsight.project.cache import Cache, cache_folder
cache, hits = Cache(cache_folder(), 32 * 20_000), 0
for turn in range(400):
    key = str(turn % 150)
    cache.put(key, Shortfall(Cause.CUTOFF, key + sys.argv[1] * 5000))
    if found := cache.get(Shortfall, key):
        hits += 1
        assert found.message in [key + letter * 5000 for letter in "abc"]
assert hits > 200
"""


def test_processes_that_write_and_evict_at_once_read_whole_entries():
    racers = [subprocess.Popen([sys.executable, "-c", RACER, letter]) for letter in "abc"]
    assert [racer.wait() for racer in racers] == [0, 0, 0]


@pytest.mark.parametrize(
    "change", ["none", "python", "__init__.py", "rules/catalog.py", "libraries/torch/operations.json"]
)
def test_entries_of_other_code_are_ignored(tmp_path, cache_folder, monkeypatch, change):
    Cache(cache_folder).put("key", SAMPLE)
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(gradsight.__file__).parent, tmp_path / "gradsight", ignore=ignored)
    monkeypatch.setattr(gradsight, "__file__", str(copy / "__init__.py"))
    monkeypatch.setattr(store, "_build", store._build.__wrapped__)
    if change == "python":
        monkeypatch.setattr(sys, "version", "3.99.0")
    elif change != "none":
        (copy / change).write_bytes((copy / change).read_bytes() + b"\n")
    assert Cache(cache_folder).get(Sample, "key") == (SAMPLE if change == "none" else None)


@pytest.mark.skipif(sys.platform != "linux", reason="the folder differs by system")
def test_it_lies_in_the_users_cache_unless_it_is_moved(tmp_path, cache_folder, monkeypatch):
    assert store.cache_folder() == cache_folder
    monkeypatch.delenv(FOLDER_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.cache_folder() == tmp_path / "gradsight"
