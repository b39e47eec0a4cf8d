"""Narrow a cluster's power objects to those of one node. Its plan sees no others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from corelot.allocate.power.resolve_profile import resolve
from corelot.model.node import HOSTNAME_LABEL, Node, NodeConfig
from corelot.model.power import (
    RESOURCE_PREFIX,
    CStates,
    PowerConfig,
    PowerObject,
    PowerObjects,
    PowerWorkload,
    Selector,
    TimeOfDay,
    Uncore,
)

# The part of a node's CPUs that pods may have with a profile, as in Intel's Power Manager.
_PERCENT_OF_CPUS = {"performance": 40, "balance_performance": 60, "balance_power": 80}


class PowerObjectIndex:
    """Large clusters have objects for every node, so no node looks through them all."""

    def __init__(self, objects: PowerObjects) -> None:
        self._configs = objects.configs
        self._for_pools = {each.name: each for each in objects.profiles if each.shared}
        self._for_all = [each for each in objects.profiles if not each.shared]
        self._by_label: defaultdict[Selector, list[PowerWorkload]] = defaultdict(list)
        self._by_node: defaultdict[str, list[PowerObject]] = defaultdict(list)
        for workload in objects.workloads:
            if workload.selector is None:
                self._by_node[workload.node].append(workload)
            else:
                self._by_label[workload.selector[:1]].append(workload)
        for each in objects:
            if isinstance(each, CStates | Uncore | TimeOfDay):
                self._by_node[each.name].append(each)

    def config_of(self, node: Node) -> NodeConfig:
        """Return a node's config, with its objects and the profiles that it could need."""
        own = [*self._configs_of(node), *self._naming(node)]
        bound = list(node.node_config.power.by_pool.values())
        for each in own:
            if isinstance(each, PowerWorkload):
                bound += [each.profile, *(profile for _, profile in each.reserved)]
        schedules = [each.schedule for each in own if isinstance(each, TimeOfDay)]
        for schedule in filter(None, [node.node_config.power.schedule, *schedules]):
            bound += (name for period in schedule.periods for name in period.profiles)
        profiles = [self._for_pools[name] for name in bound if name in self._for_pools]
        return replace(
            node.node_config, power_objects=PowerObjects.of([*self._for_all, *profiles, *own])
        )

    def manages(self, node: Node) -> bool:
        """Whether pods can have profiles there. A config for other nodes changes nothing else."""
        return not self._configs or bool(self._configs_of(node))

    def _naming(self, node: Node) -> list[PowerObject]:
        labels = _labels(node)
        candidates = (
            workload
            for key in [(), *((pair,) for pair in labels.items())]
            for workload in self._by_label.get(key, ())
        )
        named = self._by_node.get(node.name) or self._by_node.get(labels[HOSTNAME_LABEL], [])
        return [*(each for each in candidates if _selects(each.selector or (), labels)), *named]

    def resources_of(self, node: Node) -> dict[str, int]:
        """Return how much of each `power.intel.com/PROFILE` pods can have of a node."""
        if not self.manages(node):
            return {}
        listed = {name for config in self._configs_of(node) for name in config.built_in}
        listed.update(profile.name for profile in self._for_all)
        cpus = len(node.topology.cpus)
        return {
            RESOURCE_PREFIX + name: cpus * _PERCENT_OF_CPUS.get(profile.epp, 100) // 100
            for name, profile in PowerObjects.of(self._for_all).all_profiles().items()
            if (name in listed or not self._configs) and name not in self._for_pools
            if profile.optional or resolve(profile, node.topology).able
        }

    def _configs_of(self, node: Node) -> list[PowerConfig]:
        return [config for config in self._configs if _selects(config.selector, _labels(node))]


def _labels(node: Node) -> dict[str, str]:
    return {HOSTNAME_LABEL: node.name, **node.attributes.labels}


def _selects(selector: Iterable[tuple[str, str]], labels: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in selector)
