"""Which running pods a PodDisruptionBudget keeps from being drained.

A drain evicts one pod after another, and waits for each replacement. So a budget stops it only if
it lets no pod go at all.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.kubernetes.fields import read_selector
from corelot.formats.kubernetes.index import Kind, Object
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.pod_constraints import PodIdentity
from corelot.model.selectors import SelectorIndex
from corelot.model.workload import WorkloadType


class _Count(NamedTuple):
    number: int
    is_percentage: bool

    def of(self, pods: int) -> int:
        return -(-self.number * pods // 100) if self.is_percentage else self.number


def with_budgets(
    running: list[RunningInstance], pending: Sequence[PendingInstance], objects: Sequence[Object]
) -> list[RunningInstance]:
    by_namespace: defaultdict[str, SelectorIndex[Object]] = defaultdict(SelectorIndex)
    for budget in (each for each in objects if each.key.kind == Kind.BUDGET):
        selector = budget.read(lambda value: optional(value, "spec.selector", read_selector, None))
        if selector is not None:
            by_namespace[budget.key.namespace].add(selector, budget)
    if not by_namespace:
        return running

    @cache
    def covering(pod: PodIdentity | None) -> list[Object]:
        if pod is None or pod.terminating:
            return []
        return list(by_namespace[pod.namespace].selecting(pod.label_map))

    items = (*(each.item for each in running), *pending)
    covered = Counter(budget for item in items for budget in covering(item.pod))
    started = (each.item for each in running if not each.starting)
    healthy = Counter(budget for item in started for budget in covering(item.pod))
    allows = {b: b.read(partial(_allows_one, pods, healthy[b])) for b, pods in covered.items()}

    def marked(instance: RunningInstance) -> RunningInstance:
        budgets = covering(instance.item.pod)
        # A pod that has not started can always go. A VM is migrated, and not evicted.
        if not budgets or instance.starting or instance.item.workload.type is WorkloadType.VM:
            return instance
        names = " and ".join(each.key.title for each in budgets[:2])
        if len(budgets) > 1:
            why = f"the budgets {names} both select it, and Kubernetes evicts no such pod"
        else:
            why = "" if allows[budgets[0]] else f"the budget {names} allows no disruption"
        return replace(instance, eviction_forbidden=why)

    return [*map(marked, running)]


def _allows_one(pods: int, healthy: int, budget: Value) -> bool:
    """A status that expects no pods is the blank one of a generated manifest."""
    allowed = optional(budget, "status.disruptionsAllowed", fields.integer, None)
    if allowed is not None and optional(budget, "status.expectedPods", fields.count, 1):
        return allowed > 0
    if most := optional(budget, "spec.maxUnavailable", _read_count, None):
        return most.of(pods) > pods - healthy
    least = optional(budget, "spec.minAvailable", _read_count, None)
    return least is None or least.of(pods) < healthy


def _read_count(value: Value) -> _Count:
    written = fields.text(value)
    return _Count(fields.count(written.removesuffix("%")), written.endswith("%"))
