"""The pods of this node, as Katalyst's advisor is told of them. No I/O."""

from collections.abc import Mapping

from corelot.agent.katalyst import constants as words
from corelot.agent.katalyst.checkpoint import Identities, PodIdentity
from corelot.agent.state.agent_state import State
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.model.workload import Qos


def pod_identities(state: State, pods: Mapping[str, Pod]) -> Identities:
    """Leave out the pods that Katalyst's advisor would not find, or would take for another class.

    It looks each one up at the kubelet, and believes only Katalyst's own annotation.
    """
    found = {}
    for name, allocation in state.allocations.items():
        if not (pod := pods.get(state.instances[name].pod)):
            continue
        level = dict(pod.template.annotations).get(words.QOS_LEVEL, words.QOS_LEVELS[Qos.SHARED])
        if level == words.QOS_LEVELS[allocation.request.qos]:
            main, lasting = pod.template.requests.main, pod.template.requests.containers
            sidecars = tuple(
                (e.name, e.millicores) for e in lasting if not e.init and e.name != main
            )
            uid = pod.mirrors or pod.uid
            found[name] = PodIdentity(uid, pod.key.namespace, pod.key.name, main, sidecars)
    return found
