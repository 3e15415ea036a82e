"""The one place that reads the wall clock. Everything else is handed the time."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

# Nodes' clocks may differ by this much. A stored time further ahead came from a wrong clock.
CLOCK_SKEW = timedelta(seconds=10)


def system_clock() -> datetime:
    return datetime.now(UTC)  # noqa: TID251
