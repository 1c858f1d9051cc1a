"""Stand-ins for the builder, which a child process can import."""

import ctypes
import os

from kl_core import logger


def fail(error, *_):
    raise error


def report(ordinal, source, profile, timings):
    logger.info("%s", f"100% of {source.manifest.name}")
    return f"{os.getpid()} {profile} ".encode() + bytes(1 << 22)


def fault(*_):
    ctypes.string_at(0)
