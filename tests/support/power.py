"""Machines with cpufreq, and power settings, for tests of the pure code."""

from dataclasses import replace

from corelot.allocate.pools.layout import lay_out
from corelot.allocate.power.plan import plan_power
from corelot.formats.config.power import read_pool_profiles, read_profile
from corelot.formats.report.power import power_entry
from corelot.model.power import PowerObjects
from corelot.model.topology import Clocks, Scaling
from tests.support.machines import cpus, even, node_state_of

SLOW = {"name": "slow", "max": "1500"}
FAST = {"name": "fast", "min": "3000"}


def clocked(topology=None, *, ranges=None, policies=(), **scaling):
    """`ranges` are MHz by cpulist. By default all CPUs have 1200-3600."""
    topology = topology or even()
    ranges = ranges or {str(topology.cpus): (1200, 3600)}
    scalings = [
        Scaling(cpus(c), (lo * 1000, hi * 1000), **scaling) for c, (lo, hi) in ranges.items()
    ]
    clocks = Clocks(scalings=tuple(scalings), shared_policies=tuple(map(cpus, policies)))
    return replace(topology, clocks=clocks)


def powered(topology, *profiles, reserved="", objects=(), **bindings):
    """Return an empty node state. Profiles and bindings are written as in a file."""
    known = PowerObjects.of([*map(read_profile, profiles), *objects])
    return node_state_of(
        topology, reserved, power=read_pool_profiles(bindings), power_objects=known
    )


def plan_of(node_state, pools=None):
    return plan_power(
        node_state, lay_out(node_state, {}) | {p: cpus(c) for p, c in (pools or {}).items()}
    )


def cpus_by_profile(node_state, pools=None):
    return {
        name: each["cpus"]
        for name, each in power_entry(plan_of(node_state, pools))["power"].items()
    }
