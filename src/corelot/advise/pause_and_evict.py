"""Protect services, in steps: take back the overlap, pause reclaimed work, evict it.

It stands apart from sizing, so it protects under an outside advisor too.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from corelot.advise.batch_cpus import BatchCpus
from corelot.advise.lending import InterferenceDetector, Lender, saturation
from corelot.advise.memory_shortage import MemoryShortage, shortages, victims_of
from corelot.advise.usage import Sample, Usage
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.layout import Pools
from corelot.allocate.pools.reclaim import ReclaimSuppression, stranded, without_lenders
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.workload import RECLAIM

# Paused work may hold a lock that a service needs, so it always gets to run again soon.
PAUSE_SECONDS, RUN_SECONDS = 3.0, 1.0
_SHUT_OUT = "no CPU is free for it, and it may not overlap the shared pools"
_CLOCK_SLACK = 0.25  # Samples come about once a second, and never exactly.
_RECENT_SECONDS = 10.0
_ACTIVE_CPUS = 0.02


class EvictionInput(Struct, frozen=True, kw_only=True):
    """The machine and its reclaimed work, as the eviction manager needs them."""

    node_state: NodeState
    pools: Pools
    lendable: CpuSet
    """What `reclaim` would have without any suppression."""
    lenders: Mapping[str, Lender]
    batch: Mapping[str, int]
    """The priority of each reclaimed instance that has a process and is not being stopped."""
    leaving: Sequence[str] = ()
    lasting: frozenset[str] = frozenset()
    """Those of `batch` that can be paused, and never evicted."""
    evict_after: float
    runs_trials: bool = False
    """The agent can find out which job delays a service, and throttle that one."""
    harmful: Mapping[str, str] = {}
    """Those of `batch` that harm a service at any throttle, and why that is known."""
    services: Mapping[str, CpuSet] = {}
    """The CPUs of all other work."""


class EvictionDecision(Struct, frozen=True, kw_only=True):
    """What to hold back, and what to evict."""

    suppression: ReclaimSuppression = ReclaimSuppression()
    evictions: Mapping[str, str] = {}
    """Why each is to go."""
    memory_is_short: bool = False
    """On the machine as a whole."""
    short_nodes: NumaSet = EMPTY


class EvictionManager:
    """Decides from each sample whether reclaimed work is paused or evicted."""

    def __init__(self) -> None:
        self._detector, self._batch_cpus = InterferenceDetector(), BatchCpus()
        self._active: dict[str, float] = {}
        self._starved: dict[str, float] = {}
        """For how many seconds each has been without a CPU."""
        self._time = 0.0
        self._pausing, self._turned = False, float("-inf")
        self._short_at_pause: set[NumaSet] = set()

    def observe(self, given: EvictionInput, sample: Sample) -> EvictionDecision:
        now, state, batch = sample.time, given.node_state, given.batch
        ran = [n for n in batch if sample.instances.get(n, Usage()).demand > _ACTIVE_CPUS]
        self._active = {n: t for n, t in self._active.items() if now - t < _RECENT_SECONDS}
        self._active |= dict.fromkeys(ran, now)
        withdrawn = self._detector.observe(
            now,
            given.lenders,
            batch_on=given.pools[RECLAIM] if ran else EMPTY,
            batch_wants=any(name in self._active for name in batch),
        )
        if given.runs_trials:  # A delay may be the doing of one job, or of none.
            withdrawn = {n: why for n, why in withdrawn.items() if saturation(given.lenders[n])}
        left = without_lenders(state, given.pools, given.lendable, withdrawn)
        without_cpus = batch.keys() & stranded(state, given.lendable).keys()
        squeezed = (batch.keys() & stranded(state, left).keys()) - without_cpus
        # These have no CPU only because a setting or an advisor keeps them off the shared ones.
        shut_out = without_cpus - stranded(state, state.reclaimable).keys()
        short = shortages(state, sample)
        holders = {n: s for s in reversed(short) for n in batch if s.concerns(n, sample)}
        shortage = next((each.message for each in short if each in holders.values()), "")
        everywhere = any(not each.numa_nodes for each in short)
        harmful = {name: why for name, why in given.harmful.items() if name in batch}
        pause_ended = self._turn(now, bool(batch and (shortage or squeezed or shut_out or harmful)))
        starved = without_cpus | (squeezed & self._active.keys()) | harmful.keys()
        overdue = self._overdue(given, now, starved - given.lasting)
        waited = f"it had no CPU for {given.evict_after:g} s"
        cause = next((f"{lender} needs its CPUs: {why}" for lender, why in withdrawn.items()), "")
        evictions = {n: f"{waited}, since none could be lent" for n in overdue if n in without_cpus}
        evictions |= {name: harmful[name] for name in overdue if name in harmful}
        still_short = [each for each in short if each.numa_nodes in self._short_at_pause]
        if pause_ended and shortage and still_short:
            evictions |= _for_memory(given, sample, still_short)
        elif pause_ended and (candidates := [name for name in overdue if name in squeezed]):
            evictions[min(candidates, key=lambda n: (batch[n], n))] = f"{waited}; {cause}"
        self._short_at_pause = {each.numa_nodes for each in short if self._pausing}
        pause = next(filter(None, (shortage, cause, *harmful.values(), _SHUT_OUT))) * self._pausing
        unneeded = self._batch_cpus.unneeded(state, sample, given.lendable, given.services)
        suppression = ReclaimSuppression(
            withdrawn=withdrawn,
            pause=pause,
            pause_all=bool(pause and everywhere),
            paused=frozenset((*holders, *harmful) if pause and not everywhere else ()),
            between_pauses=bool(shut_out) and not pause,
            unneeded=unneeded,
            measured=frozenset(stranded(state, EMPTY) if unneeded else ()),
        )
        return EvictionDecision(
            suppression=suppression,
            evictions=evictions,
            memory_is_short=everywhere,
            short_nodes=NumaSet.union(each.numa_nodes for each in short),
        )

    def _turn(self, now: float, under_pressure: bool) -> bool:
        """Alternate between pausing and running. Tell whether a full pause has just ended."""
        due = PAUSE_SECONDS if self._pausing else RUN_SECONDS
        is_over = now - self._turned >= due - _CLOCK_SLACK
        if self._pausing and (is_over or not under_pressure):
            self._pausing, self._turned = False, now
            return is_over
        if under_pressure and is_over:
            self._pausing, self._turned = True, now
        return False

    def _overdue(self, given: EvictionInput, now: float, starved: set[str]) -> list[str]:
        """Time with a CPU makes up for time without, so passing pressure evicts none."""
        seconds, self._time = min(now - self._time, PAUSE_SECONDS) if self._starved else 0.0, now
        self._starved = {
            name: max(self._starved.get(name, 0.0) + (seconds if name in starved else -seconds), 0)
            for name in given.batch
        }
        return sorted(name for name in starved if self._starved[name] >= given.evict_after)


def _for_memory(
    given: EvictionInput, sample: Sample, short: Iterable[MemoryShortage]
) -> dict[str, str]:
    evictions: dict[str, str] = {}
    for shortage in short:
        staying = {n: given.batch[n] for n in given.batch.keys() - given.lasting - evictions.keys()}
        victims = victims_of(shortage, sample, staying, [*given.leaving, *evictions])
        evictions |= dict.fromkeys(victims, shortage.message)
    return evictions
