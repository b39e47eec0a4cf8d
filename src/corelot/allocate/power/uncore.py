"""The limits of each die's uncore clock."""

from collections.abc import Sequence

from corelot.allocate.power.resolve_profile import out_of_range
from corelot.model.power import Speed, UncoreLimits
from corelot.model.topology import Die, Topology, mhz

DieLimits = tuple[tuple[Die, int | None, int | None], ...]
"""In kHz. A limit is None where the hardware's range is not known."""

_STEP_KHZ = 100_000


def resolve_uncore(config: Sequence[UncoreLimits], topology: Topology) -> DieLimits | str:
    """Return the limits, or why they are impossible. The most specific entry for a die wins."""
    dies = topology.controls.dies
    if dies is None:
        dies = tuple(Die(package, 0) for package in range(len(topology.sockets)))
    for rule in config:
        if not any(_covers(rule, die) for die in dies):
            which = f"package {rule.package}" + f" die {rule.die}" * (rule.die is not None)
            return f"the machine has no {which}, only {', '.join(map(str, dies))}"
    found = []
    narrowest_first = sorted(config, key=lambda rule: (rule.die is None, rule.package is None))
    for die in dies:
        if own := next((rule for rule in narrowest_first if _covers(rule, die)), None):
            if cause := out_of_range(own.min, own.max, die.khz):
                return f"on {die}, {cause}"
            low = _khz(own.min or Speed(percent=0), die)
            high = _khz(own.max or Speed(percent=100), die)
            if low and high and low > high:
                return (
                    f"on {die}, its min comes to {mhz(low)} MHz, above its max of {mhz(high)} MHz"
                )
            found.append((die, low, high))
    return tuple(found)


def _covers(rule: UncoreLimits, die: Die) -> bool:
    return rule.package in (None, die.package) and rule.die in (None, die.die)


def _khz(speed: Speed, die: Die) -> int | None:
    khz = speed.on(die.khz) if die.khz else speed.khz
    return khz - khz % _STEP_KHZ or None
