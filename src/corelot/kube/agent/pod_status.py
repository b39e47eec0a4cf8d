"""Show on each pod whether it is pinned, and tell the schedulers where."""

import asyncio

from corelot.agent.controller import BaseController
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance, Phase
from corelot.allocate.scheduler_assignment import assignment_of
from corelot.formats.kubernetes.pods.pinning import wants_pinning
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.scheduler_contract import NUMA_ASSIGNMENT, PINNED, write_assignment
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.transitions import numa_nodes_of
from corelot.kube.client.api import CONFLICT, NOT_FOUND, STRATEGIC, Api, ApiError, Object, now

_SUBJECT = "the conditions of pods"
_GATHER_SECONDS, _RETRY_SECONDS = 0.1, 5.0
_WITHOUT_CONDITION = {"conditions": [{"type": PINNED, "$patch": "delete"}]}


def status_patch(
    state: State, instance: Instance, pod: Pod, problem: str, *, confirmed: bool = True
) -> Object:
    """Return a patch for `pods/status`, which is empty if there is nothing to change."""
    patch: Object = {}
    allocation = None if instance.unmanaged else state.allocations.get(instance.name)
    assigned = assignment_of(allocation) if allocation else {}
    if (
        allocation
        and assigned
        and (assigned, allocation.cpus) != (pod.numa_assignment, pod.assigned_cpus)
    ):
        text = write_assignment(state.node, assigned, allocation.cpus)
        patch["metadata"] = {"annotations": {NUMA_ASSIGNMENT: text}}
    if allocation and wants_pinning(allocation.request):
        where = f"CPU {allocation.cpus}" if allocation.cpus else f"{allocation.request.qos} CPUs"
        nodes = numa_nodes_of(allocation)
        message = problem or f"It has {where}" + f" on NUMA node {nodes}" * bool(nodes)
        # Before a container runs, the agent could still die and leave it to start unpinned.
        is_known = (instance.phase is Phase.RUNNING and (confirmed or problem)) or pod.pinned
        pinned = not problem if is_known else None
    elif not allocation and instance.message:
        pinned, message = False, instance.message
    else:
        pinned, message = None, ""
    if pinned is None and pod.pinned is not None:
        patch["status"] = _WITHOUT_CONDITION
    elif pinned is not None and (pinned, message) != (pod.pinned, pod.pinned_message):
        reason = "Pinned" if pinned else "FailedPinning"
        condition = {"type": PINNED, "status": str(pinned), "reason": reason, "message": message}
        changed = {} if pinned == pod.pinned else {"lastTransitionTime": now()}
        patch["status"] = {"conditions": [condition | changed]}
    return patch


async def patch_status(api: Api, pod: Pod, patch: Object) -> None:
    """With the uid, it cannot reach another pod of the same name."""
    metadata = {**patch.get("metadata", {}), "uid": pod.uid}
    try:
        await api.call(
            "PATCH", f"{pod.ref.path}/status", {**patch, "metadata": metadata}, kind=STRATEGIC
        )
    except ApiError as error:
        if error.status not in (NOT_FOUND, CONFLICT):
            raise


async def clear_status(api: Api, pod: Pod) -> None:
    if pod.pinned is not None or pod.numa_assignment is not None:
        metadata = {"annotations": {NUMA_ASSIGNMENT: None}}
        await patch_status(api, pod, {"metadata": metadata, "status": _WITHOUT_CONDITION})


class PodStatusWriter:
    """Keeps the condition and the NUMA assignment of each pod as the agent's state has them."""

    def __init__(
        self, api: Api, cache: NodeCache, controller: BaseController, enforcer: PodEnforcer
    ) -> None:
        self._api, self._cache = api, cache
        self._controller, self._enforcer = controller, enforcer
        self._patched: dict[str, str] = {}
        """The version of each pod that was patched. The next patch waits for a newer one."""
        self.due = asyncio.Event()

    async def run(self) -> None:
        while not self._enforcer.observing:
            await self.due.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            self.due.clear()
            warning = None
            for name in list(self._controller.state.instances):
                try:
                    await self._write(name)
                except ApiError as error:
                    warning = f"cannot write {_SUBJECT}: {error}"
            self._enforcer.warning_by_subject.set(_SUBJECT, warning)
            self._patched = {u: v for u, v in self._patched.items() if u in self._cache.pods}
            if warning:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _write(self, name: str) -> None:
        state = self._controller.state
        pod = self._cache.pods.get(state.instances[name].pod) if name in state.instances else None
        if pod is None or pod.terminating or self._patched.get(pod.uid) == pod.version:
            return
        problem = self._controller.problems.get(name, "")
        confirmed = self._enforcer.is_confirmed(name)
        if patch := status_patch(state, state.instances[name], pod, problem, confirmed=confirmed):
            await patch_status(self._api, pod, patch)
            self._patched[pod.uid] = pod.version
