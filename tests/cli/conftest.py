import io
import json

import pytest
from command_samples import write

from gradsight.cli.main import main


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def command(tmp_path, monkeypatch, capsysbinary):
    """Runs the command in a new folder, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def call(*words, stdin=b""):
        content = stdin if isinstance(stdin, bytes) else stdin.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        status = main(words)
        return status, *(text.decode(errors="surrogateescape") for text in capsysbinary.readouterr())

    return call


@pytest.fixture
def check(command, tmp_path):
    def call(files, *words, **options):
        write(tmp_path, files)
        return command("check", *words, **options)

    return call


@pytest.fixture
def findings(check):
    def call(files, *words, **options):
        return json.loads(check(files, "--output-format", "json", *words, **options)[1])

    return call
