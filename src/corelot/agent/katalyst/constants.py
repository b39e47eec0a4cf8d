"""Katalyst's words for classes, pools and annotations, and how long the two sides wait."""

import re
from collections.abc import Container

from msgspec import Struct

from corelot.allocate.node_state import Allocation
from corelot.allocate.pools.advice import FALLBACK, ISOLATION
from corelot.model.backoff import Backoff
from corelot.model.workload import Qos

QOS_LEVELS = {qos: f"{qos.value}_cores" for qos in Qos}
INTERRUPT = "interrupt"
HEADROOM = "cpu_numa_headroom"

# Annotations, with Katalyst's enhancements flattened as its plugin sends them.
QOS_LEVEL = "katalyst.kubewharf.io/qos_level"
NUMA_BINDING, NUMA_EXCLUSIVE, NUMA_HINT = "numa_binding", "numa_exclusive", "numa_hint"
CPUSET_POOL = "cpuset_pool"
LEND, PID, UNREPORTED = "corelot/lend", "corelot/pid", "corelot/unreported_pods"
TRUE = "true"

_BOUND_POOL = re.compile(r"(.+)-NUMA([0-9]{1,3})")


def bound_node(allocation: Allocation) -> int | None:
    """Return the node of NUMA-bound shared work. Katalyst has no way to bind that to several."""
    return (
        allocation.numa_nodes.first
        if allocation.request.qos is Qos.SHARED and len(allocation.numa_nodes) == 1
        else None
    )


def owner_name(pool: str, node: int | None) -> str:
    """Katalyst has a pool of its own for the members of a pool that are bound to a node."""
    plain = node is None or pool == FALLBACK or pool.startswith(ISOLATION)
    return pool if plain else f"{pool}-NUMA{node}"


def split_pool(name: str, literal: Container[str] = ()) -> tuple[str, int | None]:
    """Return the pool and node that a name stands for. A user's name is `literal`, however odd."""
    found = None if name in literal else _BOUND_POOL.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, None)


def shown(name: str) -> str:
    """Quote a name that the other side chose, for a message."""
    return repr(name[:80])


class Timing(Struct, frozen=True, kw_only=True):
    """The intervals of the protocol, in seconds."""

    period: float = 5.0
    """From one piece of advice to the next, while the workloads stay the same."""
    deadline: float = 5.0
    """For the answer to a call."""
    silence: float = 60.0
    """For the next message of a stream. Katalyst's advisor says nothing in its first 30 s."""
    gathering: float = 0.05
    """After a change, for those that follow it."""
    sample: float = 1.0
    retry: Backoff = Backoff(0.8, 30.0)
    stable: float = 120.0
    """A conversation that lasted this long starts the back-off anew."""

    def failures_after(self, before: int, *, lasted: float) -> int:
        return 1 if lasted >= self.stable else before + 1


USUAL = Timing()
