"""Timing that mizzle and a peer share, each in its own environment."""

import time


def timed(function, repeats=1):
    """The function's result, and the least CPU time that it took."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        seconds.append(time.process_time() - start)
    return result, min(seconds)
