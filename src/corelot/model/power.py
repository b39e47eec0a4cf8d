"""Power profiles, how a node binds them to its pools, and the `power.intel.com/v1` objects.

The agent stores these values. So a new field needs a default, and no name or default may change.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec import Struct
from msgspec.structs import astuple

from corelot.model import selectors
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import KHZ_PER_MHZ, PERFORMANCE, mhz

GROUP = "power.intel.com"
RESOURCE_PREFIX = f"{GROUP}/"

_SPAN_KHZ = 200 * KHZ_PER_MHZ
_PERCENT_BY_PREFERENCE = {"balance_performance": 75, "balance_power": 50}


class Speed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A clock speed, absolute or relative."""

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
    """Clock speeds, a governor and idle states, under one name."""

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


class CStates(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The idle states of one node."""

    name: str
    """That of its node."""
    shared: IdleStates = IdleStates()
    by_profile: tuple[tuple[str, IdleStates], ...] = ()
    by_cpu: tuple[tuple[int, IdleStates], ...] = ()


class Period(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What replaces a node's usual settings from one time of day until the next period."""

    at: int
    """In seconds after midnight."""
    share: str = ""
    reclaim: str = ""
    reserve: str = ""
    cstates: CStates | None = None
    workloads: tuple[tuple[str, str], ...] = ()
    """Profiles for dedicated work, by workload or instance."""
    pods: tuple[tuple[selectors.Selector, str], ...] = ()
    """The same by labels. Of two that select a pod, the later counts."""

    @property
    def time(self) -> str:
        hours, minutes, seconds = self.at // 3600, self.at // 60 % 60, self.at % 60
        return f"{hours:02}:{minutes:02}" + f":{seconds:02}" * bool(seconds)

    @property
    def profiles(self) -> list[str]:
        targets = (profile for _, profile in (*self.workloads, *self.pods))
        return [name for name in (self.share, self.reclaim, self.reserve, *targets) if name]


class Schedule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The periods of a day, in order. The last goes on past midnight."""

    periods: tuple[Period, ...]
    time_zone: str = ""
    """Empty stands for the machine's own."""


class PoolProfiles(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A node's own `power` key: the profile of each kind of pool."""

    share: str = ""
    reclaim: str = ""
    reserve: str = ""
    uncore: tuple[UncoreLimits, ...] = ()
    schedule: Schedule | None = None

    @property
    def by_pool(self) -> dict[str, str]:
        bound = {"share": self.share, "reclaim": self.reclaim, "reserve": self.reserve}
        return {pool: profile for pool, profile in bound.items() if profile}


Selector = tuple[tuple[str, str], ...]


class PowerConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which nodes have power profiles."""

    name: str
    selector: Selector = ()
    built_in: tuple[str, ...] = ()
    """The built-in profiles that pods may ask for."""


class PowerWorkload(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A profile for all CPUs of the nodes selected, or for some CPUs of one node."""

    name: str
    profile: str = ""
    created: str = ""
    selector: Selector | None = None
    """None unless it is for all CPUs."""
    reserved: tuple[tuple[CpuSet, str], ...] = ()
    """The CPUs that it leaves out, each with a profile of their own or none."""
    node: str = ""
    cpus: CpuSet = EMPTY


class Uncore(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The uncore limits of one node."""

    name: str
    """That of its node."""
    limits: tuple[UncoreLimits, ...] = ()


class TimeOfDay(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The schedule of one node."""

    name: str
    """That of its node."""
    schedule: Schedule
    reserved: CpuSet = EMPTY
    """The CPUs that its profiles leave out, where the node has no shared PowerWorkload."""


PowerObject = PowerProfile | PowerConfig | PowerWorkload | CStates | Uncore | TimeOfDay


def title(each: PowerObject) -> str:
    """Return what tells an object from all others, such as `PowerProfile/eco`.

    One that is made from a part of another is named by that one's title.
    """
    return each.name if "/" in each.name else f"{type(each).__name__}/{each.name}"


class PowerObjects(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each kind is ordered by name, so nothing can depend on the order of arrival."""

    profiles: tuple[PowerProfile, ...] = ()
    configs: tuple[PowerConfig, ...] = ()
    workloads: tuple[PowerWorkload, ...] = ()
    cstates: tuple[CStates, ...] = ()
    uncores: tuple[Uncore, ...] = ()
    times_of_day: tuple[TimeOfDay, ...] = ()

    @classmethod
    def of(cls, objects: Iterable[PowerObject]) -> PowerObjects:
        """Of two with one title, the later counts."""
        by_title = {title(each): each for each in objects}
        ordered = [by_title[key] for key in sorted(by_title)]
        return cls(
            profiles=tuple(each for each in ordered if isinstance(each, PowerProfile)),
            configs=tuple(each for each in ordered if isinstance(each, PowerConfig)),
            workloads=tuple(each for each in ordered if isinstance(each, PowerWorkload)),
            cstates=tuple(each for each in ordered if isinstance(each, CStates)),
            uncores=tuple(each for each in ordered if isinstance(each, Uncore)),
            times_of_day=tuple(each for each in ordered if isinstance(each, TimeOfDay)),
        )

    def __iter__(self) -> Iterator[PowerObject]:
        return chain.from_iterable(astuple(self))

    def __bool__(self) -> bool:
        return any(astuple(self))

    def all_profiles(self) -> dict[str, PowerProfile]:
        """Return the profiles by name, with the built-in ones that none of them replaces."""
        return BUILT_IN | {profile.name: profile for profile in self.profiles}
