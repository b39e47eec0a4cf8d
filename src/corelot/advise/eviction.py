"""Relief for services, in steps: take back the overlap, pause reclaimed work, evict it.

It stands apart from sizing, so it protects under an outside advisor too.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from corelot.advise.interference import InterferenceDetector, Lender
from corelot.advise.memory_shortage import MemoryShortage, shortages, victims_of
from corelot.advise.usage import Sample, Usage
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.layout import Pools
from corelot.allocate.pools.reclaim import ReclaimSuppression, stranded, without_lenders
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.workload import RECLAIM

# Paused work may hold a lock that a service needs, so it always gets to run again soon.
PAUSE_SECONDS, BREATHER_SECONDS = 3.0, 1.0
_SHUT_OUT = "no CPU is free for it, and it may not overlap the shared pools"
_CLOCK_SLACK = 0.25  # Samples come about once a second, and never exactly.
_RECENT_SECONDS = 10.0
_ACTIVE_CPUS = 0.02


class EvictionInput(Struct, frozen=True, kw_only=True):
    node_state: NodeState
    pools: Pools
    lendable: CpuSet
    """What `reclaim` would have without any curb."""
    lenders: Mapping[str, Lender]
    batch: Mapping[str, int]
    """The priority of each reclaimed instance that has a process and is not being stopped."""
    leaving: Sequence[str] = ()
    lasting: frozenset[str] = frozenset()
    """Those of `batch` that can be paused, and never evicted."""
    evict_after: float


class EvictionDecision(Struct, frozen=True, kw_only=True):
    suppression: ReclaimSuppression = ReclaimSuppression()
    evictions: Mapping[str, str] = {}
    """Why each is to go."""
    memory_is_short: bool = False
    """On the machine as a whole."""
    short_nodes: NumaSet = EMPTY


class EvictionManager:
    def __init__(self) -> None:
        self._watch = InterferenceDetector()
        self._active: dict[str, float] = {}
        self._starved: dict[str, float] = {}
        """For how many seconds each has been without a CPU."""
        self._time = 0.0
        self._pausing, self._turned = False, float("-inf")
        self._short_at_pause: set[NumaSet] = set()

    def observe(self, eviction_input: EvictionInput, sample: Sample) -> EvictionDecision:
        now = sample.time
        ran = [
            n
            for n in eviction_input.batch
            if sample.instances.get(n, Usage()).demand > _ACTIVE_CPUS
        ]
        self._active = {n: t for n, t in self._active.items() if now - t < _RECENT_SECONDS}
        self._active |= dict.fromkeys(ran, now)
        withdrawn = self._watch.observe(
            now,
            eviction_input.lenders,
            batch_on=eviction_input.pools[RECLAIM] if ran else EMPTY,
            batch_wants=any(name in self._active for name in eviction_input.batch),
        )
        left = without_lenders(
            eviction_input.node_state, eviction_input.pools, eviction_input.lendable, withdrawn
        )
        homeless = (
            eviction_input.batch.keys()
            & stranded(eviction_input.node_state, eviction_input.lendable).keys()
        )
        squeezed = (
            eviction_input.batch.keys() & stranded(eviction_input.node_state, left).keys()
        ) - homeless
        # These have no CPU only because a setting or an advisor keeps them off the shared ones.
        shut_out = (
            homeless
            - stranded(eviction_input.node_state, eviction_input.node_state.reclaimable).keys()
        )
        short = shortages(eviction_input.node_state, sample)
        holders = {
            n: s for s in reversed(short) for n in eviction_input.batch if s.concerns(n, sample)
        }
        shortage = next((each.message for each in short if each in holders.values()), "")
        everywhere = any(not each.numa_nodes for each in short)
        pause_ended = self._turn(
            now, bool(eviction_input.batch and (shortage or squeezed or shut_out))
        )
        overdue = self._overdue(
            eviction_input,
            now,
            (homeless | (squeezed & self._active.keys())) - eviction_input.lasting,
        )
        waited = f"it had no CPU for {eviction_input.evict_after:g} s"
        cause = next((f"{host} needs its CPUs: {why}" for host, why in withdrawn.items()), "")
        evictions = {n: f"{waited}, since none could be lent" for n in overdue if n in homeless}
        still_short = [each for each in short if each.numa_nodes in self._short_at_pause]
        if pause_ended and shortage and still_short:
            evictions |= _for_memory(eviction_input, sample, still_short)
        elif pause_ended and (candidates := [name for name in overdue if name in squeezed]):
            evictions[min(candidates, key=lambda n: (eviction_input.batch[n], n))] = (
                f"{waited}; {cause}"
            )
        self._short_at_pause = {each.numa_nodes for each in short if self._pausing}
        pause = (shortage or cause or _SHUT_OUT) if self._pausing else ""
        suppression = ReclaimSuppression(
            withdrawn=withdrawn,
            pause=pause,
            pause_all=bool(pause and everywhere),
            paused=frozenset(holders if pause and not everywhere else ()),
            breather=bool(shut_out) and not pause,
        )
        return EvictionDecision(
            suppression=suppression,
            evictions=evictions,
            memory_is_short=everywhere,
            short_nodes=NumaSet.union(each.numa_nodes for each in short),
        )

    def _turn(self, now: float, pressed: bool) -> bool:
        """Take turns between a pause and a breather. Tell whether a full pause has just ended."""
        due = PAUSE_SECONDS if self._pausing else BREATHER_SECONDS
        is_over = now - self._turned >= due - _CLOCK_SLACK
        if self._pausing and (is_over or not pressed):
            self._pausing, self._turned = False, now
            return is_over
        if pressed and is_over:
            self._pausing, self._turned = True, now
        return False

    def _overdue(self, eviction_input: EvictionInput, now: float, starved: set[str]) -> list[str]:
        """Time with a CPU makes up for time without, so passing pressure evicts none."""
        seconds, self._time = min(now - self._time, PAUSE_SECONDS) if self._starved else 0.0, now
        self._starved = {
            name: max(self._starved.get(name, 0.0) + (seconds if name in starved else -seconds), 0)
            for name in eviction_input.batch
        }
        return sorted(name for name in starved if self._starved[name] >= eviction_input.evict_after)


def _for_memory(
    eviction_input: EvictionInput, sample: Sample, short: Iterable[MemoryShortage]
) -> dict[str, str]:
    evictions: dict[str, str] = {}
    for shortage in short:
        staying = {
            n: eviction_input.batch[n]
            for n in eviction_input.batch.keys() - eviction_input.lasting - evictions.keys()
        }
        victims = victims_of(shortage, sample, staying, [*eviction_input.leaving, *evictions])
        evictions |= dict.fromkeys(victims, shortage.message)
    return evictions
