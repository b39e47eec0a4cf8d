"""Where each VM of a plan could go next."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from corelot.auction.node_fit import fit
from corelot.auction.types import NodeInfo
from corelot.model.refusal import Refusal
from corelot.model.workload import NumaPolicy, Request, Workload


class MigrationTargets(NamedTuple):
    """How many nodes one VM could migrate to."""

    compatible: int = 0
    """The other nodes that it may use, and that can give its rate."""
    targets: int = 0
    """Those of them that have room for it as well."""


def migration_targets(
    vms: Mapping[str, tuple[Workload, int]], nodes: Sequence[NodeInfo]
) -> dict[str, MigrationTargets]:
    """Each VM comes with the position of its node. Each is judged as if no other moved."""
    movable = {
        name: vm for name, vm in vms.items() if len(nodes) > 1 and not vm[0].not_migratable_reason
    }
    return dict.fromkeys(vms, MigrationTargets()) | (_count(movable, nodes) if movable else {})


def _count(
    vms: Mapping[str, tuple[Workload, int]], nodes: Sequence[NodeInfo]
) -> dict[str, MigrationTargets]:
    import numpy as np

    from corelot.auction.filter_masks import Mask
    from corelot.auction.snapshot import ClusterSnapshot

    snapshot = ClusterSnapshot(nodes)

    @cache
    def admitting(request: Request) -> Mask:
        found = snapshot.room.may_fit(request)
        # The arrays are exact about unbound amounts, so VMs of one CPU count share a pass.
        unbound = request.numa is NumaPolicy.ANY and not request.explicit
        if unbound and request != (cpus_only := _without_amounts(request)):
            return found & admitting(cpus_only)
        for node in np.flatnonzero(found):
            found[node] = not isinstance(fit(snapshot.node_states[node], request), Refusal)
        return found

    counts = {}
    for name, (workload, own) in vms.items():
        compatible = snapshot.masks.allowed(workload.constraints).copy()
        compatible[own] = False
        roomy = compatible & admitting(workload.request)
        counts[name] = MigrationTargets(
            int(np.count_nonzero(compatible)), int(np.count_nonzero(roomy))
        )
    return counts


def _without_amounts(request: Request) -> Request:
    return replace(request, memory=0, hugepages=(), disk=0, resources=())
