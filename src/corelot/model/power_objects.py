"""Profiles and the `power.intel.com/v1` objects: all about power that belongs to no one node.

The agent stores these values. So a new field needs a default, and no name or default may change.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import Struct

from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import BUILT_IN, IdleStates, PowerProfile, UncoreLimits

Selector = tuple[tuple[str, str], ...]


class PowerConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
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


class CStates(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    """That of its node."""
    shared: IdleStates = IdleStates()
    by_profile: tuple[tuple[str, IdleStates], ...] = ()
    by_cpu: tuple[tuple[int, IdleStates], ...] = ()


class Uncore(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    """That of its node."""
    limits: tuple[UncoreLimits, ...] = ()


PowerObject = PowerProfile | PowerConfig | PowerWorkload | CStates | Uncore


def title(each: PowerObject) -> str:
    """Return what tells an object from all others, such as `PowerProfile/eco`."""
    return f"{type(each).__name__}/{each.name}"


class PowerObjects(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each kind is ordered by name, so nothing can depend on the order of arrival."""

    profiles: tuple[PowerProfile, ...] = ()
    configs: tuple[PowerConfig, ...] = ()
    workloads: tuple[PowerWorkload, ...] = ()
    cstates: tuple[CStates, ...] = ()
    uncores: tuple[Uncore, ...] = ()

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
        )

    def __iter__(self) -> Iterator[PowerObject]:
        yield from self.profiles
        yield from self.configs
        yield from self.workloads
        yield from self.cstates
        yield from self.uncores

    def __bool__(self) -> bool:
        return bool(self.profiles or self.configs or self.workloads or self.cstates or self.uncores)

    def all_profiles(self) -> dict[str, PowerProfile]:
        """Return the profiles by name, with the built-in ones that none of them replaces."""
        return BUILT_IN | {profile.name: profile for profile in self.profiles}
