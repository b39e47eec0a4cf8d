"""Whether one node takes one instance. Every strategy ends by asking this."""

from corelot.allocate.admission import admit, resizable, resize
from corelot.allocate.node_state import Grant, Ledger
from corelot.model.node import HOSTNAME_LABEL, Traits
from corelot.model.node_constraints import Needs, NodeTerms, Requirement, Taint
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.tsc import Tsc, format_rate, whole_khz
from corelot.model.workload import Qos, Request


def mismatch(node: str, traits: Traits, needs: Needs) -> Refusal | None:
    """Return why a node can never take the workload, whatever room it has."""
    if needs.unsupported:
        return unsupported(needs)
    if needs.os and needs.os is not traits.os:
        return Refusal(Reason.OS, lambda: f"needs {needs.os}; the machine runs {traits.os}")
    for key, value in needs.selector:
        if (found := label(node, traits, key)) != value:
            return _wrong_label(key, value, found)
    if needs.terms is not None and not _meets(node, traits, needs.terms):
        return _no_term_met(needs.terms)
    for taint in traits.taints:
        if not any(toleration.covers(taint) for toleration in needs.tolerations):
            return _not_tolerated(taint)
    return _lacks(node, traits, needs)


def _lacks(node: str, traits: Traits, needs: Needs) -> Refusal | None:
    if needs.agent and not traits.agent:
        return Refusal(Reason.AGENT, lambda: "needs pinning; no corelot agent enforces there")
    if unmet := [terms for terms in needs.volumes if not _meets(node, traits, terms)]:
        return Refusal(
            Reason.VOLUMES, lambda: f"has a volume that {_no_term_met(unmet[0]).message}"
        )
    if (needs.invtsc or needs.tsc_hz) and not keeps_time(traits.tsc, needs):
        return Refusal(Reason.TSC, lambda: explain_rate(traits.tsc, needs.tsc_hz))
    return None


def keeps_time(tsc: Tsc | None, needs: Needs) -> bool:
    if needs.tsc_hz:
        return tsc is not None and tsc.starts(needs.tsc_hz)
    return tsc is not None or not needs.invtsc


def unsupported(needs: Needs) -> Refusal:
    fields = ", ".join(needs.unsupported)
    return Refusal(Reason.UNSUPPORTED, lambda: f"corelot cannot evaluate {fields}")


def label(node: str, traits: Traits, key: str) -> str | None:
    return traits.labels.get(key, node if key == HOSTNAME_LABEL else None)


def fit(ledger: Ledger, request: Request) -> Grant | Refusal:
    return beyond_headroom(ledger, request) or admit(ledger, request)


def regrant_for(ledger: Ledger, name: str, request: Request) -> Grant | Refusal:
    """Fit a new request of a placed instance: where it is, unless that takes a new place."""
    old = ledger.grants[name]
    if request == old.request:
        return old
    if not resizable(old.request, request):
        return fit(ledger.without(name), request)
    grows = request.millicores > old.request.millicores
    refusal = beyond_headroom(ledger.without(name), request) if grows else None
    return refusal or resize(ledger, name, request)


def headroom(ledger: Ledger) -> int:
    """Return the millicores that reclaimed work may request of a node in all."""
    return max(len(ledger.reclaimable) * MILLI - ledger.withheld, 0)


def beyond_headroom(ledger: Ledger, request: Request) -> Refusal | None:
    if request.qos is not Qos.RECLAIMED or not request.millicores:
        return None
    if ledger.reclaimed + request.millicores <= headroom(ledger):
        return None

    def explain() -> str:
        spare = " to spare" if ledger.withheld else ""
        return (
            f"needs {counted(format_millicores(request.millicores), 'CPU')} of headroom; "
            f"the reclaim pool has {format_millicores(headroom(ledger))}{spare}, "
            f"and other reclaimed work requests {format_millicores(ledger.reclaimed)}"
        )

    return Refusal(Reason.HEADROOM, explain)


def _meets(node: str, traits: Traits, terms: NodeTerms) -> bool:
    def holds(each: Requirement) -> bool:
        return each.holds_for(node if each.key is None else label(node, traits, each.key))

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
