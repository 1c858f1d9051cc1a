"""Interrupts a call at each point in turn, as Ctrl-C may."""

import itertools
import os
import re
import sys
import traceback

_SERVING = re.compile("/src/kl_(core|ort|trt)/")


def interrupt(call, point):
    """Raise `KeyboardInterrupt` at the place with this number. Gives that place, or None if the call has fewer.

    The places are where Python handles signals: the start of a function, and the return from one. They are counted in
    the serving packages, and in the context managers that those use. Python drops an interrupt in `__del__`.
    """
    places, numbers = [], itertools.count(1)

    def hook(frame, event, _):
        frame = frame.f_back if event == "return" else frame
        if event not in ("call", "return", "c_return") or not _is_ours(frame) or next(numbers) < point:
            return
        if any(outer.f_code.co_name == "__del__" for outer, _ in traceback.walk_stack(frame)):
            return
        places.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        call()
    except KeyboardInterrupt:
        assert places
    finally:
        sys.setprofile(None)
    return places[0] if places else None


def _is_ours(frame):
    while frame is not None and frame.f_code.co_filename.endswith("contextlib.py"):
        frame = frame.f_back
    return frame is not None and _SERVING.search(frame.f_code.co_filename) is not None


def at_each_point(prepare, verify, step=1):
    """`prepare` gives a call, which is interrupted at the next point, and then `verify` is called. Gives the count."""
    for point in itertools.count(1, step):
        place = interrupt(prepare(), point)
        try:
            verify()
        except Exception as error:
            raise AssertionError(f"after an interrupt at {place}") from error
        if place is None:
            return point
