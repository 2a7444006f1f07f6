"""The pages that PyPI and VS Code show for the two packages, and the links in their metadata."""

import os
from pathlib import Path

URL_VARIABLE = "GRADSIGHT_REPOSITORY_URL"
# Both pages lie one folder below the top of the repository.
_INTO_REPOSITORY = "](../"


def repository_url() -> str:
    """Empty unless the build was given one."""
    url = os.environ.get(URL_VARIABLE, "").rstrip("/").removesuffix(".git")
    if url and not url.startswith("https://"):
        raise SystemExit(f"{URL_VARIABLE} must be the repository's https:// address, not {url!r}.")
    return url


def links(url: str) -> dict[str, str]:
    if not url:
        return {}
    return {"Repository": url, "Documentation": f"{url}/tree/HEAD/docs", "Issues": f"{url}/issues"}


def page(source: Path, url: str) -> str:
    """PyPI and VS Code need web addresses, so with no URL the paragraphs with relative links are dropped."""
    kept = []
    for paragraph in source.read_text(encoding="utf-8").split("\n\n"):
        if url or _INTO_REPOSITORY not in paragraph:
            view = "raw" if paragraph.startswith("![") else "blob"
            kept.append(paragraph.replace(_INTO_REPOSITORY, f"]({url}/{view}/HEAD/"))
    return "\n\n".join(kept)
