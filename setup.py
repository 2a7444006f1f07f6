"""The metadata that depends on the repository's address. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import setup

SERVER = Path(__file__).parent / "server"
sys.path.append(str(SERVER / "tools"))

from package_pages import links, page, repository_url  # noqa: E402

setup(
    long_description=page(SERVER / "README.md", repository_url()),
    long_description_content_type="text/markdown",
    project_urls=links(repository_url()),
)
