"""Tell when a hypervisor takes unusually much CPU time from this machine.

Services suffer then, but no job is to blame, and no throttle helps.
"""

from collections import deque
from statistics import median

_NOTICEABLE, _RISE = 0.012, 3  # A share of all CPU time, and times the usual share.
_READINGS = 41  # Steal that lasts for half of these is usual.


class StealDetector:
    """It remembers the recent shares of stolen time."""

    def __init__(self) -> None:
        self._shares: deque[float] = deque(maxlen=_READINGS)

    def is_unusual(self, share: float) -> bool:
        """Call this with each new reading."""
        self._shares.append(share)
        return share > _NOTICEABLE and share > _RISE * median(self._shares)
