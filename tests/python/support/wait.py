"""Waiting on conditions. Every wait has a deadline, and says what it saw instead."""

import asyncio
import time
from collections.abc import Callable
from pprint import pformat

# Long enough for a client's third retry on a busy machine. Only a failing test waits it out.
DEADLINE_SECONDS = 30
POLL_SECONDS = 0.01


async def until(what: str, check: Callable[[], object], seen: Callable[[], object]) -> None:
    """Returns once `check` is true. `seen` gives the evidence for a failure."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not check():
        if time.monotonic() > deadline:
            raise AssertionError(f"Timed out waiting for {what}. Saw:\n{pformat(seen())}")
        await asyncio.sleep(POLL_SECONDS)
