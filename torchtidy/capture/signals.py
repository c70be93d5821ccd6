"""A signal's handler runs in whatever code is running, which may be ours."""

import signal
import traceback


def pass_on_if_the_users(error: Exception) -> None:
    """What a handler raised, such as a timeout, is no fault of ours to turn into a warning."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
