"""Errors in gradsight itself. For users they lose one file or answer; in tests they end the run."""

from __future__ import annotations

import logging
import os
import traceback

FATAL_SWITCH = "GRADSIGHT_FATAL_ERRORS"
FATAL_STATUS = 70  # EX_SOFTWARE, which no command gives for another reason

log = logging.getLogger(__name__)


def internal_error(error: Exception) -> str:
    """The message for an exception that is about to be swallowed."""
    if os.environ.get(FATAL_SWITCH) == "1":
        traceback.print_exception(error)
        # SystemExit passes every `except Exception`, and also gets out of an asyncio event loop.
        raise SystemExit(FATAL_STATUS) from error
    log.debug("internal error", exc_info=error)
    return f"internal error in gradsight ({type(error).__name__}: {error})"
