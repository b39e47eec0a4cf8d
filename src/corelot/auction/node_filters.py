"""The rules on which nodes a workload may go to, however much room they have.

Each is written once, against `Nodes`. For one node it gives a bool, and for a cluster a mask.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import and_, or_
from typing import Any, NamedTuple, Protocol

from corelot.model.node import HOSTNAME_LABEL, NodeAttributes
from corelot.model.node_constraints import (
    CORDON,
    NodeConstraints,
    NodeTerms,
    Operator,
    Requirement,
    Taint,
)
from corelot.model.refusal import Reason, Refusal
from corelot.model.tsc import Tsc, format_rate, whole_khz

NO_AGENT = "needs pinning; no corelot agent enforces there"

PerNode = Any
"""A bool or an int for one node, and an array of them for many. Combine them with `&` and `|`."""


class Nodes(Protocol):
    """One node or many. Many are asked once for each distinct value, which keeps this fast."""

    def where(self, attribute: str, test: Callable[[Any], bool]) -> PerNode:
        """Test a field of `NodeAttributes`."""

    def having(self, requirement: Requirement) -> PerNode:
        """Test a label, or the name."""

    def number(self, read: Callable[[NodeAttributes], int]) -> PerNode:
        """Give a number to compare, for a test that would have too many distinct values."""


class SingleNode(NamedTuple):
    """One node as `Nodes`."""

    name: str
    attributes: NodeAttributes

    def where(self, attribute: str, test: Callable[[Any], bool]) -> bool:
        return test(getattr(self.attributes, attribute))

    def having(self, requirement: Requirement) -> bool:
        return requirement.holds_for(self.label(requirement.key))

    def number(self, read: Callable[[NodeAttributes], int]) -> int:
        return read(self.attributes)

    def label(self, key: str | None) -> str | None:
        if key is None:
            return self.name
        return self.attributes.labels.get(key, self.name if key == HOSTNAME_LABEL else None)


class NodeFilter(NamedTuple):
    """One scheduling rule."""

    reason: Reason
    summary: str
    """What is said of all the nodes that fail it, as in "3 tainted"."""
    passes: Callable[[Nodes, NodeConstraints], PerNode]
    """Plain True if the workload asks nothing of this rule."""
    explain: Callable[[SingleNode, NodeConstraints], str]


def mismatch(node: str, attributes: NodeAttributes, constraints: NodeConstraints) -> Refusal | None:
    """Return why a node can never take the workload, whatever room it has."""
    if constraints.unsupported:
        return unsupported(constraints)
    single = SingleNode(node, attributes)
    for each in FILTERS:
        if not each.passes(single, constraints):
            return Refusal(each.reason, partial(each.explain, single, constraints))
    return None


def unsupported(constraints: NodeConstraints) -> Refusal:
    fields = ", ".join(constraints.unsupported)
    return Refusal(Reason.UNSUPPORTED, lambda: f"corelot cannot evaluate {fields}")


def _is_selected(nodes: Nodes, wanted: NodeConstraints) -> PerNode:
    selected = wanted.terms is None or _meets(nodes, wanted.terms)
    for key, value in wanted.selector:
        selected = selected & nodes.having(Requirement(key, Operator.IN, (value,)))
    return selected


def _not_selected(node: SingleNode, wanted: NodeConstraints) -> str:
    for key, value in wanted.selector:
        if (found := node.label(key)) != value:
            has = "no such label" if found is None else f"{key}={found}"
            return f"needs the label {key}={value}; the machine has {has}"
    return _no_term_met(wanted.terms or ())


def _meets(nodes: Nodes, terms: NodeTerms) -> PerNode:
    return reduce(or_, (reduce(and_, map(nodes.having, term)) for term in terms if term), False)


def _no_term_met(terms: NodeTerms) -> str:
    either = " or ".join(" and ".join(map(str, term)) for term in terms if term)
    return f"needs a machine with {either}" if either else "its node affinity matches nothing"


def untolerated(taints: tuple[Taint, ...], wanted: NodeConstraints) -> Taint | None:
    for taint in taints:
        if not any(each.covers(taint) for each in wanted.tolerations):
            return taint
    return None


def is_cordoned(attributes: NodeAttributes, wanted: NodeConstraints) -> bool:
    return CORDON in attributes.taints and bool(untolerated((CORDON,), wanted))


def _not_tolerated(node: SingleNode, wanted: NodeConstraints) -> str:
    if is_cordoned(node.attributes, wanted):
        return "the machine is cordoned"
    return f"does not tolerate the machine's taint {untolerated(node.attributes.taints, wanted)}"


def _reaches_volumes(nodes: Nodes, wanted: NodeConstraints) -> PerNode:
    return not wanted.volumes or reduce(and_, (_meets(nodes, terms) for terms in wanted.volumes))


def _volume_out_of_reach(node: SingleNode, wanted: NodeConstraints) -> str:
    unmet = next(terms for terms in wanted.volumes if not _meets(node, terms))
    return f"has a volume that {_no_term_met(unmet)}"


def supports_tsc(nodes: Nodes, wanted: NodeConstraints) -> PerNode:
    if not (rate := wanted.tsc_hz):
        return not wanted.invtsc or nodes.number(_above_tsc_span) > 0
    # QEMU cuts a rate to whole kHz, which at the low end can take it out of the span.
    return (nodes.number(_lowest_tsc) <= whole_khz(rate)) & (rate < nodes.number(_above_tsc_span))


def _lowest_tsc(attributes: NodeAttributes) -> int:
    return attributes.tsc.span.start if attributes.tsc else 0


def _above_tsc_span(attributes: NodeAttributes) -> int:
    return attributes.tsc.span.stop if attributes.tsc else 0


def explain_rate(tsc: Tsc | None, rate: int | None) -> str:
    wanted = f"needs a TSC rate of {format_rate(rate)}" if rate else "needs a fixed TSC rate"
    if tsc is None:
        return f"{wanted}; the machine's is not known, so give it under `tsc`"
    if rate and tsc.fits(rate):
        wanted += f", which QEMU cuts to {format_rate(whole_khz(rate))}"
    lowest = "up" if tsc.scalable else format_rate(tsc.span[0])
    return f"{wanted}; the machine runs at {tsc}, and gives {lowest} to {format_rate(tsc.span[-1])}"


# A node is refused for the first of these that it fails.
FILTERS = (
    NodeFilter(
        Reason.OS,
        "another system",
        lambda nodes, wanted: not wanted.os or nodes.where("os", lambda os: os is wanted.os),
        lambda node, wanted: f"needs {wanted.os}; the machine runs {node.attributes.os}",
    ),
    NodeFilter(Reason.SELECTOR, "not selected", _is_selected, _not_selected),
    NodeFilter(
        Reason.TAINTS,
        "tainted",
        lambda nodes, wanted: nodes.where("taints", lambda has: not untolerated(has, wanted)),
        _not_tolerated,
    ),
    NodeFilter(
        Reason.AGENT,
        "without an agent",
        lambda nodes, wanted: not wanted.agent or nodes.where("agent", bool),
        lambda *_: NO_AGENT,
    ),
    NodeFilter(Reason.VOLUMES, "without its volumes", _reaches_volumes, _volume_out_of_reach),
    NodeFilter(
        Reason.TSC,
        "without its TSC rate",
        supports_tsc,
        lambda node, wanted: explain_rate(node.attributes.tsc, wanted.tsc_hz),
    ),
)
