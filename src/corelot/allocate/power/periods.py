"""A node's power settings during one period of its schedule."""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.model.node import NodeConfig
from corelot.model.power import Period, PowerWorkload, title
from corelot.model.selectors import Labels, selects


def config_during(config: NodeConfig, period: Period) -> NodeConfig:
    own, objects = config.power, config.power_objects
    if own.schedule:
        pools = {pool: getattr(period, pool) for pool in ("share", "reclaim", "reserve")}
        return replace(config, power=replace(own, **{p: name for p, name in pools.items() if name}))
    if period.cstates:
        cstates = replace(period.cstates, name=title(objects.times_of_day[0]))
        objects = replace(objects, cstates=(cstates,))
    if period.share:
        # As in Intel's Power Manager: it changes the shared PowerWorkload, or stands in for one.
        source, workloads = objects.times_of_day[0], objects.workloads
        made = PowerWorkload(name=title(source), selector=(), reserved=((source.reserved, ""),))
        shared = [each for each in workloads if each.selector is not None] or [made]
        others = (each for each in workloads if each.selector is None)
        changed = (replace(each, profile=period.share) for each in shared)
        objects = replace(objects, workloads=(*changed, *others))
    return replace(config, power_objects=objects)


def with_pods(period: Period, labels: Mapping[str, Labels]) -> Period:
    """Name the instances that it selects, given the labels of those that are pods."""
    selected = {
        name: profile
        for selector, profile in period.pods
        for name, own in labels.items()
        if selects(selector, own)
    }
    return replace(period, workloads=period.workloads + tuple(sorted(selected.items())))
