"""Whether one node takes one instance. Every strategy ends by asking this."""

from corelot.allocate.admission import admit, resizable, resize
from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.node_filters import mismatch
from corelot.model.node import NodeAttributes
from corelot.model.node_constraints import NodeConstraints
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import QOS_RECLAIMED, Request


def try_node(
    node: str,
    attributes: NodeAttributes,
    state: NodeState,
    constraints: NodeConstraints,
    request: Request,
    pod_refusal: Refusal | None = None,
) -> Allocation | Refusal:
    """Run the node filters, then the pod filters, whose answer is given, and then admission."""
    return mismatch(node, attributes, constraints) or pod_refusal or fit(state, request)


def fit(state: NodeState, request: Request) -> Allocation | Refusal:
    return beyond_headroom(state, request) or admit(state, request)


def readmit_for(state: NodeState, name: str, request: Request) -> Allocation | Refusal:
    """Fit a new request of a placed instance: where it is, unless that takes a new place."""
    old = state.allocations[name]
    if request == old.request:
        return old
    if not resizable(old.request, request):
        return fit(state.without(name), request)
    grows = request.millicores > old.request.millicores
    refusal = beyond_headroom(state.without(name), request) if grows else None
    return refusal or resize(state, name, request)


def headroom(state: NodeState) -> int:
    """Return the millicores that reclaimed work may request of a node in all."""
    return max(len(state.reclaimable) * MILLI - state.withheld, 0)


def beyond_headroom(state: NodeState, request: Request) -> Refusal | None:
    if request.qos is not QOS_RECLAIMED or not request.millicores:
        return None
    if state.reclaimed + request.millicores <= headroom(state):
        return None

    def explain() -> str:
        spare = " to spare" if state.withheld else ""
        return (
            f"needs {counted(format_millicores(request.millicores), 'CPU')} of headroom; "
            f"the reclaim pool has {format_millicores(headroom(state))}{spare}, "
            f"and other reclaimed work requests {format_millicores(state.reclaimed)}"
        )

    return Refusal(Reason.HEADROOM, explain)
