"""Keep KubeVirt's labels for the TSC rates that each node can give."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from corelot.formats.kubernetes.index import Kind, path_of
from corelot.formats.kubernetes.kubevirt import recorded_rate
from corelot.formats.kubernetes.kubevirt_launcher import read_config
from corelot.formats.kubernetes.tsc_labels import labelled_rates, rate_label
from corelot.formats.text.fields import Value
from corelot.kube.client.api import MERGE, Api, ApiError, Object
from corelot.kube.client.informer import Informer
from corelot.kube.scheduler.cache import Cache
from corelot.model.errors import InputError
from corelot.model.node import Node
from corelot.model.selectors import Labels
from corelot.model.tsc import diff_labels

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2.0
_SCHEDULABLE = "kubevirt.io/schedulable"


class TscLabeller:
    """Keeps each node's labels in step with the TSC rates in use."""

    def __init__(self, api: Api, cache: Cache, node_selector: Labels) -> None:
        self._api, self._cache, self._selector = api, cache, node_selector
        self._recorded: dict[str, int] = {}
        self._configured: dict[str, int] = {}
        self._complaints: dict[str, str] = {}
        self.informers = [
            Informer(api, path_of(kind), partial(_note, rates, read), optional=True)
            for kind, rates, read in (
                (Kind.VM_INSTANCE, self._recorded, recorded_rate),
                (Kind.KUBEVIRT, self._configured, lambda value: read_config(value).tsc_hz),
            )
        ]

    async def run(self) -> None:
        while True:
            if not any(informer.problem for informer in self.informers):  # A rate may be missing.
                nodes = list(self._cache.nodes.values())
                in_use = {*self._recorded.values(), *(self._configured.values() or _lowest(nodes))}
                pool = [n for n in nodes if self._selector.items() <= n.attributes.labels.items()]
                for node, labels in _changes(pool, in_use):
                    await self._patch(node, labels)
            await asyncio.sleep(_PERIOD_SECONDS)

    async def _patch(self, node: str, labels: dict[str, str | None]) -> None:
        try:
            patch = {"metadata": {"labels": labels}}
            await self._api.call("PATCH", f"{path_of(Kind.NODE)}/{node}", patch, kind=MERGE)
            self._complaints.pop(node, None)
        except ApiError as error:
            if self._complaints.get(node) != str(error):
                log.warning("cannot label %s: %s", node, error)
            self._complaints[node] = str(error)


def _lowest(nodes: Iterable[Node]) -> list[int]:
    """Return the rate that KubeVirt gives its next VM, if there is one."""
    usable = (n.attributes.tsc for n in nodes if n.attributes.labels.get(_SCHEDULABLE) == "true")
    return sorted(tsc.hz for tsc in usable if tsc)[:1]


def _changes(
    nodes: Iterable[Node], in_use: set[int]
) -> Iterator[tuple[str, dict[str, str | None]]]:
    for node in nodes:
        present = labelled_rates(node.attributes.labels)
        diff = diff_labels(node.attributes.tsc, in_use, present)
        labels: dict[str, str | None] = {rate_label(rate): "true" for rate in diff.add - present}
        if labels := labels | dict.fromkeys(map(rate_label, diff.remove)):
            yield node.name, labels


def _note(
    rates: dict[str, int], read: Callable[[Value], int | None], uid: str, value: Object | None
) -> None:
    rates.pop(uid, None)
    try:
        if value and (rate := read(value)):
            rates[uid] = rate
    except InputError as error:
        log.warning("%s is left out: %s", value and value["metadata"]["name"], error)
