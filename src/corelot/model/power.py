"""Power profiles, and how a node binds them to its pools.

The agent stores these values. So a new field needs a default, and no name or default may change.
"""

from msgspec import Struct

from corelot.model.clocks import KHZ_PER_MHZ, PERFORMANCE, mhz

GROUP = "power.intel.com"
RESOURCE_PREFIX = f"{GROUP}/"

_SPAN_KHZ = 200 * KHZ_PER_MHZ
_PERCENT_BY_PREFERENCE = {"balance_performance": 75, "balance_power": 50}


class Speed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    khz: int = 0
    percent: float | None = None
    """Of the way from the hardware's lowest speed to its highest. It replaces `khz`."""

    def on(self, hardware: tuple[int, int]) -> int:
        low, high = hardware
        if self.percent is None:
            return self.khz
        exact = low + round((high - low) * self.percent / 100)
        return high if exact == high else max(mhz(exact) * KHZ_PER_MHZ, low)

    def __str__(self) -> str:
        return f"{mhz(self.khz)} MHz" if self.percent is None else f"{self.percent:g}%"


class IdleStates(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which idle states a CPU may enter."""

    max_latency: int | None = None
    """In microseconds."""
    states: tuple[tuple[str, bool], ...] = ()
    """Pairs of name and whether it is allowed. They outrank `max_latency`."""

    def allows(self, name: str, latency: int | None) -> bool | None:
        """Return None for a state that is left as it was found."""
        named = dict(self.states).get(name)
        if named is not None or self.max_latency is None or latency is None:
            return named
        return latency <= self.max_latency

    def __bool__(self) -> bool:
        return self.max_latency is not None or bool(self.states)


class PowerProfile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    min: Speed | None = None
    max: Speed | None = None
    span: int = 0
    """In place of `min`: how many kHz that lies below `max`."""
    governor: str = ""
    epp: str = ""
    idle: IdleStates = IdleStates()
    optional: bool = False
    """Work that names it runs even where it cannot be had."""
    shared: bool = False
    """It is for pools, and no workload can ask for it."""

    @property
    def sets_clock(self) -> bool:
        return bool(self.min or self.max or self.governor or self.epp)


def by_preference(name: str, epp: str) -> PowerProfile:
    """Return the 200 MHz that Intel's Power Manager gives a preference with no range."""
    top = Speed(percent=_PERCENT_BY_PREFERENCE.get(epp, 100))
    return PowerProfile(name=name, max=top, span=_SPAN_KHZ, epp=epp)


BUILT_IN = {
    name: by_preference(name, name.replace("-", "_"))
    for name in (PERFORMANCE, "balance-performance", "balance-power")
}


class UncoreLimits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For one die, for each die of one package, or for all."""

    package: int | None = None
    die: int | None = None
    min: Speed | None = None
    max: Speed | None = None


class PoolProfiles(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A node's own `power` key: the profile of each kind of pool."""

    share: str = ""
    reclaim: str = ""
    reserve: str = ""
    uncore: tuple[UncoreLimits, ...] = ()

    @property
    def by_pool(self) -> dict[str, str]:
        bound = {"share": self.share, "reclaim": self.reclaim, "reserve": self.reserve}
        return {pool: profile for pool, profile in bound.items() if profile}
