"""Plain requests run up a tab on their node, which goes into its ledger only when that is needed.

A plain request is shared and unbound, and takes only CPU, memory, disk and a slot. Most of a large
batch is such, and this spares making a new ledger for each.
"""

from corelot.allocate.node_state import Grant, Ledger
from corelot.auction.filters import fit
from corelot.auction.snapshot import Fleet
from corelot.auction.types import Item
from corelot.model.refusal import Refusal
from corelot.model.workload import DISK, MEMORY, SLOTS, NumaPolicy, Qos, Request

Left = tuple[int, int, int, int]
"""Millicores, memory, disk and slots."""

_PLAIN = Qos.SHARED, NumaPolicy.ANY, (), (), None


class Tabs:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open: dict[int, dict[str, Grant]] = {}
        self.left = [_left_in(ledger) for ledger in fleet.ledgers]
        """On each node, with its tab counted."""

    def fit(self, node: int, request: Request) -> Grant | Refusal:
        """Say yes where there is plainly room. Anything else is for the node's own admission."""
        if _is_plain(request):
            cpu, memory, disk, slots = self.left[node]
            if (
                request.millicores < cpu
                and request.memory <= memory
                and request.disk <= disk
                and slots > 0
            ):
                return Grant(request=request)
        return fit(self.ledger(node), request)

    def give(self, item: Item, node: int, grant: Grant) -> None:
        request = grant.request
        if _is_plain(request):
            cpu, memory, disk, slots = self.left[node]
            self.left[node] = (
                cpu - request.millicores,
                memory - request.memory,
                disk - request.disk,
                slots - 1,
            )
            self._open.setdefault(node, {})[item.name] = grant
            self._fleet.changes.append(node)
        else:
            self.ledger(node)
            self._fleet.give(item, node, grant)
            self.left[node] = _left_in(self._fleet.ledgers[node])

    def take_back(self, item: Item, node: int) -> None:
        self.ledger(node)
        self._fleet.take_back(item, node)
        self.left[node] = _left_in(self._fleet.ledgers[node])

    def ledger(self, node: int) -> Ledger:
        ledgers = self._fleet.ledgers
        if node in self._open:
            ledgers[node] = ledgers[node].with_grants(self._open.pop(node))
        return ledgers[node]

    def settled(self) -> Fleet:
        """Return the fleet, with every tab in its ledger."""
        for node in list(self._open):
            self.ledger(node)
        return self._fleet


def _is_plain(request: Request) -> bool:
    return (request.qos, request.numa, request.hugepages, request.resources, request.site) == _PLAIN


def _left_in(ledger: Ledger) -> Left:
    amounts = ledger.amounts
    return ledger.free_millicores, amounts[MEMORY], amounts[DISK], amounts[SLOTS]
