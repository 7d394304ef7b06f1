"""The package's logger, through which all library code reports."""

import logging
import os
import sys
from typing import override


def is_rank_zero() -> bool:
    """Return True if `RANK`, which torchrun sets, is unset or 0."""
    return os.environ.get("RANK", "0") == "0"


class _StdoutHandler(logging.Handler):
    """Looks `sys.stdout` up for each record, because torchreid writes its log files by replacing it."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if is_rank_zero():
            text = "Warning: " * (record.levelno >= logging.WARNING) + self.format(record)
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # a file name need not be encodable in it
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            sys.stdout.flush()


logger = logging.getLogger("tlreid_ext")
logger.addHandler(_StdoutHandler())
logger.propagate = False  # or a handler on the root logger would repeat each line
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
