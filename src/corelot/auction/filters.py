"""Whether one node takes one instance. Every strategy ends by asking this."""

from corelot.allocate.admission import admit, resizable, resize
from corelot.allocate.node_state import Allocation, NodeState
from corelot.model.node import HOSTNAME_LABEL, NodeAttributes
from corelot.model.node_constraints import NodeConstraints, NodeTerms, Requirement, Taint
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.tsc import Tsc, format_rate, whole_khz
from corelot.model.workload import Qos, Request


def mismatch(node: str, attributes: NodeAttributes, constraints: NodeConstraints) -> Refusal | None:
    """Return why a node can never take the workload, whatever room it has."""
    if constraints.unsupported:
        return unsupported(constraints)
    if constraints.os and constraints.os is not attributes.os:
        return Refusal(
            Reason.OS, lambda: f"needs {constraints.os}; the machine runs {attributes.os}"
        )
    for key, value in constraints.selector:
        if (found := label(node, attributes, key)) != value:
            return _wrong_label(key, value, found)
    if constraints.terms is not None and not _meets(node, attributes, constraints.terms):
        return _no_term_met(constraints.terms)
    for taint in attributes.taints:
        if not any(toleration.covers(taint) for toleration in constraints.tolerations):
            return _not_tolerated(taint)
    return _lacks(node, attributes, constraints)


def _lacks(node: str, attributes: NodeAttributes, constraints: NodeConstraints) -> Refusal | None:
    if constraints.agent and not attributes.agent:
        return Refusal(Reason.AGENT, lambda: "needs pinning; no corelot agent enforces there")
    if unmet := [terms for terms in constraints.volumes if not _meets(node, attributes, terms)]:
        return Refusal(
            Reason.VOLUMES, lambda: f"has a volume that {_no_term_met(unmet[0]).message}"
        )
    if (constraints.invtsc or constraints.tsc_hz) and not supports_tsc(attributes.tsc, constraints):
        return Refusal(Reason.TSC, lambda: explain_rate(attributes.tsc, constraints.tsc_hz))
    return None


def supports_tsc(tsc: Tsc | None, constraints: NodeConstraints) -> bool:
    if constraints.tsc_hz:
        return tsc is not None and tsc.starts(constraints.tsc_hz)
    return tsc is not None or not constraints.invtsc


def unsupported(constraints: NodeConstraints) -> Refusal:
    fields = ", ".join(constraints.unsupported)
    return Refusal(Reason.UNSUPPORTED, lambda: f"corelot cannot evaluate {fields}")


def label(node: str, attributes: NodeAttributes, key: str) -> str | None:
    return attributes.labels.get(key, node if key == HOSTNAME_LABEL else None)


def fit(node_state: NodeState, request: Request) -> Allocation | Refusal:
    return beyond_headroom(node_state, request) or admit(node_state, request)


def readmit_for(node_state: NodeState, name: str, request: Request) -> Allocation | Refusal:
    """Fit a new request of a placed instance: where it is, unless that takes a new place."""
    old = node_state.allocations[name]
    if request == old.request:
        return old
    if not resizable(old.request, request):
        return fit(node_state.without(name), request)
    grows = request.millicores > old.request.millicores
    refusal = beyond_headroom(node_state.without(name), request) if grows else None
    return refusal or resize(node_state, name, request)


def headroom(node_state: NodeState) -> int:
    """Return the millicores that reclaimed work may request of a node in all."""
    return max(len(node_state.reclaimable) * MILLI - node_state.withheld, 0)


def beyond_headroom(node_state: NodeState, request: Request) -> Refusal | None:
    if request.qos is not Qos.RECLAIMED or not request.millicores:
        return None
    if node_state.reclaimed + request.millicores <= headroom(node_state):
        return None

    def explain() -> str:
        spare = " to spare" if node_state.withheld else ""
        return (
            f"needs {counted(format_millicores(request.millicores), 'CPU')} of headroom; "
            f"the reclaim pool has {format_millicores(headroom(node_state))}{spare}, "
            f"and other reclaimed work requests {format_millicores(node_state.reclaimed)}"
        )

    return Refusal(Reason.HEADROOM, explain)


def _meets(node: str, attributes: NodeAttributes, terms: NodeTerms) -> bool:
    def holds(each: Requirement) -> bool:
        return each.holds_for(node if each.key is None else label(node, attributes, each.key))

    return any(term and all(map(holds, term)) for term in terms)


def _no_term_met(terms: NodeTerms) -> Refusal:
    def explain() -> str:
        either = " or ".join(" and ".join(map(str, term)) for term in terms if term)
        return f"needs a machine with {either}" if either else "its node affinity matches nothing"

    return Refusal(Reason.SELECTOR, explain)


def _wrong_label(key: str, value: str, found: str | None) -> Refusal:
    has = "no such label" if found is None else f"{key}={found}"
    return Refusal(Reason.SELECTOR, lambda: f"needs the label {key}={value}; the machine has {has}")


def explain_rate(tsc: Tsc | None, rate: int | None) -> str:
    wanted = f"needs a TSC rate of {format_rate(rate)}" if rate else "needs a fixed TSC rate"
    if tsc is None:
        return f"{wanted}; the machine's is not known, so give it under `tsc`"
    if rate and tsc.fits(rate):
        wanted += f", which QEMU cuts to {format_rate(whole_khz(rate))}"
    lowest = "up" if tsc.scalable else format_rate(tsc.span[0])
    return f"{wanted}; the machine runs at {tsc}, and gives {lowest} to {format_rate(tsc.span[-1])}"


def _not_tolerated(taint: Taint) -> Refusal:
    return Refusal(Reason.TAINTS, lambda: f"does not tolerate the machine's taint {taint}")
