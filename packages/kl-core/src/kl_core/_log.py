"""The one logger that all packages write to."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("kernel_lens")


class _Console(logging.Handler):
    """Writes to the current stderr, unless the application has set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"[kernel-lens] {record.getMessage()}", file=sys.stderr)


logger.addHandler(_Console())


def set_verbose(verbose: bool = True) -> None:
    """Report each step of a compile or a load, and not only what needs attention."""
    logger.setLevel(logging.INFO if verbose else logging.NOTSET)
