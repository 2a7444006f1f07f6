"""`gradsight server`."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="accepted for editors that pass it")


def run(arguments: argparse.Namespace) -> int:
    from gradsight.lsp.server import serve

    return serve()
