"""The last sample, the sum of all, and why each pool last changed."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from corelot.advise.advisor import Recommendation
from corelot.advise.usage import Sample, Usage, total
from corelot.agent.state import reclaim
from corelot.agent.state.agent_state import State
from corelot.agent.state.events import Event, Kind
from corelot.allocate.pools.reclaim import ReclaimSuppression
from corelot.auction.node_fit import headroom
from corelot.formats.report.entries import Json
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, RESERVE

log = logging.getLogger(__name__)


class AdviceHistory:
    """Remembers the last change of each pool, and logs evictions."""

    def __init__(self, record: Callable[[list[Event]], None], *, from_outside: bool) -> None:
        self.sample, self._record_events = Sample(time=0.0), record
        self.totals: dict[str, defaultdict[str, float]] = {}
        """The seconds of each instance so far, by field of `Usage`."""
        self._unreported: dict[str, str] = {}
        self._source = "awaited" if from_outside else "built-in"
        self._changes: dict[str, tuple[float, str]] = {}

    def follow(self, old: State, new: State) -> None:
        """Record the cause that any change may have. One that advice made gets a better one."""
        same_machine = old.node_state.allocatable is new.node_state.allocatable
        why = "work came or went" if same_machine else "the machine or its settings changed"
        self._changes = {pool: each for pool, each in self._changes.items() if pool in new.pools}
        self._record_resized(old, new, why)
        for name, each in new.instances.items() if new.instances is not old.instances else ():
            if each.evictions > old.instances.get(name, each).evictions:
                log.warning("%s: evicted, because %s", name, each.evicted_for)

    def took_outside_advice(self, old: State, new: State) -> None:
        self._source = "outside"
        self._record_resized(old, new, "the outside advisor said so")

    def took_sample(
        self, old: State, new: State, sample: Sample, recommendation: Recommendation | None
    ) -> None:
        """Without a recommendation, outside advice is in force or awaited."""
        self._add_up(new, sample)
        self.sample, self._source = sample, "built-in" if recommendation else self._source
        self._record_resized(old, new, "other pools changed")
        if recommendation:
            self.record_sizes(recommendation, sample.time)
        self._log_suppression(old.suppression, new.suppression)
        # Only now has each change its best cause.
        changes, self._unreported = self._unreported, {}
        self._record_events(
            [Event("", Kind.POOL, f"{pool}: {why}") for pool, why in changes.items()]
        )

    def record_sizes(self, recommendation: Recommendation, now: float) -> None:
        for part, size in recommendation.sizes.items():
            if size.change.time == now:
                step = "" if size.change.before in (0, size.cpus) else f"from {size.change.before} "
                where = "" if part.numa_node is None else f" on NUMA node {part.numa_node}"
                self._record(part.pool, f"{step}to {size.cpus}{where}: {size.change.why}")

    def _add_up(self, state: State, sample: Sample) -> None:
        seconds = sample.time - self.sample.time if self.sample.time else 0.0
        self.totals = {
            name: self.totals.get(name) or defaultdict(float) for name in state.instances
        }
        for name in sample.instances.keys() & self.totals.keys():
            usage, sums = sample.instances[name], self.totals[name]
            for field in ("cpu", "wait", "throttled", "disk_stall", "memory_stall"):
                sums[field] += getattr(usage, field) * seconds

    def _log_suppression(self, was: ReclaimSuppression, now: ReclaimSuppression) -> None:
        for lender in was.withdrawn.keys() - now.withdrawn.keys():
            self._record(RECLAIM, f"{lender} lends again")
        for lender in now.withdrawn.keys() - was.withdrawn.keys():
            self._record(RECLAIM, why := f"{lender} stopped lending: {now.withdrawn[lender]}")
            log.info("%s", why)
        if now.pause != was.pause:
            self._record(RECLAIM, f"paused: {now.pause}" if now.pause else "a pause has ended")

    def add_to(self, document: Json, state: State) -> None:
        usages = self.sample.instances
        for name in usages.keys() & document["placed"].keys() & state.allocations.keys():
            stalls = {k: round(getattr(usages[name], k), 3) for k in ("disk_stall", "memory_stall")}
            document["placed"][name]["usage"] = _usage_entry(usages[name]) | stalls
        members = reclaim.usage_by_pool(state, self.sample)
        by_pool = {pool: total(each.values()) for pool, each in members.items()}
        by_pool[RECLAIM] = total(usages[name] for name in state.reclaimed if name in usages)
        pools = {
            pool: self._pool_entry(state, pool, by_pool.get(pool, Usage()))
            for pool in state.pools
            if pool != RESERVE
        }
        document["nodes"][state.node]["advice"] = {
            "source": self._source,
            "headroom": headroom(state.node_state) / MILLI,
            "unmanaged": round(self.sample.unmanaged, 3),
            "withdrawn": dict(state.suppression.withdrawn),
            "pools": pools,
        }

    def _pool_entry(self, state: State, pool: str, usage: Usage) -> Json:
        advised = sum(block.size for block in state.advice.blocks if pool in block.pools)
        when, why = self._changes.get(pool, (None, ""))
        return {
            "size": len(state.pools[pool]),
            "advised": advised or None,
            "usage": _usage_entry(usage),
            "why": why,
            "seconds_ago": when and round(time.monotonic() - when, 1),
        }

    def _record_resized(self, old: State, new: State, why: str) -> None:
        for pool, cpus in new.pools.items():
            if (before := len(old.pools.get(pool, EMPTY))) != len(cpus):
                self._record(pool, f"from {before} to {len(cpus)}: {why}")

    def _record(self, pool: str, why: str) -> None:
        self._changes[pool] = time.monotonic(), why
        self._unreported[pool] = why


def _usage_entry(usage: Usage) -> Json:
    times = {key: round(getattr(usage, key), 3) for key in ("cpu", "wait", "throttled")}
    return {**times, "memory": usage.memory}
