"""Bind new claims as their pods are placed, as Kubernetes does with WaitForFirstConsumer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from corelot.auction.filter_masks import FilterMasks, Mask
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import NewClaim, VolumePool
from corelot.model.quantity import format_bytes
from corelot.model.refusal import Reason


class _Volumes:
    """Those of one pool, as pairs of a volume and a node that reaches it."""

    def __init__(self, pool: VolumePool, masks: FilterMasks, size: int) -> None:
        @cache
        def reaching(constraints: NodeConstraints) -> np.ndarray:
            passing = masks.passing(constraints, Reason.VOLUMES)
            return np.flatnonzero(np.broadcast_to(passing, size))

        self.reach = [reaching(NodeConstraints(volumes=reach)) for _, reach in pool.volumes]
        self.is_free = np.ones(len(pool.volumes), dtype=np.bool_)
        self._sizes = np.array([bytes_ for bytes_, _ in pool.volumes], dtype=np.float64)
        self._nodes, self._size = np.concatenate([np.zeros(0, np.intp), *self.reach]), size
        self._volumes = np.repeat(np.arange(len(self.reach)), [*map(len, self.reach)])

    def free_by_node(self, size: int) -> np.ndarray:
        return np.bincount(self._nodes[self._usable(size)], minlength=self._size)

    def take(self, node: int, size: int) -> int | None:
        """Take the smallest that will do."""
        for volume in self._volumes[self._usable(size) & (self._nodes == node)][:1]:
            self.is_free[volume] = False
            return int(volume)
        return None

    def _usable(self, size: int) -> Mask:
        return (self.is_free & (self._sizes >= size))[self._volumes]


class ClaimBinder:
    """A claim is unbound again once the last of its pods has been taken back."""

    def __init__(self, masks: FilterMasks, size: int) -> None:
        self._size, self._pools = size, cache(lambda pool: _Volumes(pool, masks, size))
        self._users: defaultdict[str, list[int]] = defaultdict(list)
        self._bound: dict[str, int | None] = {}

    def count(self, claims: Sequence[NewClaim], node: int, change: int) -> None:
        for claim in sorted(claims, key=lambda each: -each.size):
            users = self._users[claim.name]
            users.append(node) if change > 0 else users.remove(node)
            if claim.pool and users and claim.name not in self._bound:
                self._bound[claim.name] = self._pools(claim.pool).take(node, claim.size)
            elif claim.pool and not users and (volume := self._bound.pop(claim.name)) is not None:
                self._pools(claim.pool).is_free[volume] = True

    def allowed(self, claims: Sequence[NewClaim]) -> Iterator[tuple[Mask, str]]:
        """Yield the nodes that each claim allows, and why it allows no other."""
        needed: defaultdict[VolumePool, int] = defaultdict(int)
        for claim in sorted(claims, key=lambda each: -each.size):
            volume = self._bound.get(claim.name)
            if claim.one_node and (users := self._users.get(claim.name)):
                yield (
                    self._only(users[:1]),
                    f"shares the ReadWriteOnce claim {claim.name} with a pod on another machine",
                )
            elif claim.pool and volume is not None:
                yield (
                    self._only(self._pools(claim.pool).reach[volume]),
                    f"cannot reach the volume of {claim.name}",
                )
            elif pool := claim.pool:
                needed[pool] += 1  # The larger claims before it need volumes that would do too.
                size = f" of {format_bytes(claim.size)} or more" * bool(claim.size)
                why = f"needs an unclaimed volume{size} in the class {pool.storage_class!r}"
                yield self._pools(pool).free_by_node(claim.size) >= needed[pool], why

    def _only(self, nodes: Sequence[int] | np.ndarray) -> Mask:
        mask = np.zeros(self._size, dtype=np.bool_)
        mask[nodes] = True
        return mask
