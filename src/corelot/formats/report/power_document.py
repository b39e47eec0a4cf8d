"""One node as `corelot power` shows it."""

from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.layout import Pools
from corelot.allocate.power.plan import plan_in_full
from corelot.formats.kubernetes.power_node import power_node
from corelot.formats.report.power import Json, wanted_pools, wanted_uncore, warnings_of
from corelot.model.power import Period


def node_document(name: str, node_state: NodeState, pools: Pools, period: Period | None) -> Json:
    plan, schedule = (
        plan_in_full(node_state, pools, period),
        node_state.allocatable.node_config.schedule,
    )
    document: Json = {
        "cpufreq": bool(node_state.topology.controls.scalings),
        "pools": wanted_pools(plan),
        "uncore": wanted_uncore(plan),
        "warnings": warnings_of(plan),
        "power_node": power_node(name, node_state, plan),
    }
    if schedule and period:
        following = next((each for each in schedule.periods if each.at > period.at), None)
        until, zone = (following or schedule.periods[0]).time, schedule.time_zone or None
        document["period"] = {"since": period.time, "until": until, "time_zone": zone}
    return document
