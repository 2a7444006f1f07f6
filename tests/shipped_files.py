"""What each package must carry of the server."""

from pathlib import Path

SERVER = Path(__file__).parents[1] / "server" / "gradsight"


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("[!.]*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def assert_whole_server(folder):
    """Every module and every data file."""
    assert files_in(folder) == files_in(SERVER)
