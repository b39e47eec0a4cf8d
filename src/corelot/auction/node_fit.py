"""Whether one node takes one instance. Every strategy ends by asking this."""

from corelot.allocate.admission import admit, resizable, resize
from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.node_filters import mismatch
from corelot.model.node import NodeAttributes
from corelot.model.node_constraints import NodeConstraints
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import Qos, Request


def try_node(
    node: str,
    attributes: NodeAttributes,
    node_state: NodeState,
    constraints: NodeConstraints,
    request: Request,
    pod_refusal: Refusal | None = None,
) -> Allocation | Refusal:
    """Run the node filters, then the pod filters, whose answer is given, and then admission."""
    return mismatch(node, attributes, constraints) or pod_refusal or fit(node_state, request)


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
