"""The objects that run the agent on nodes, and that confine each agent to its own."""

from collections.abc import Mapping

from corelot.formats.kubernetes.pods.annotations import CLASS_KEYS
from corelot.formats.kubernetes.scheduler_contract import NUMA_ASSIGNMENT, PINNED
from corelot.formats.kubernetes.tsc_labels import RATE
from corelot.kube.manifests.agent_pods import linux_pod, windows_pod
from corelot.kube.manifests.parts import (
    MANAGED,
    WATCH_CRDS,
    Component,
    Manifest,
    rule,
)
from corelot.model.power import GROUP as POWER

_ADMISSION = "admissionregistration.k8s.io/v1"
_TOPOLOGY = "topology.node.k8s.io"
_OWN_NODE = "request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]"


def agent_objects(
    *,
    namespace: str,
    image: str,
    node_selector: Mapping[str, str],
    namespace_selector: Mapping[str, str],
    observe: bool,
    windows_image: str = "",
    advisor: str = "",
) -> list[Manifest]:
    """The policies come before the rights that they limit."""
    component, windows = Component("agent", namespace), Component("agent-windows", namespace)
    flags = [f"--namespace-selector={key}={value}" for key, value in namespace_selector.items()]
    flags += ["--observe"] * observe
    sets = [
        component.running("DaemonSet", linux_pod(component, image, node_selector, flags, advisor))
    ]
    if windows_image:
        pod = windows_pod(windows, windows_image, node_selector, flags)
        sets.append(windows.running("DaemonSet", {**pod, "serviceAccountName": component.name}))
    return [
        component.namespaced("v1", "ServiceAccount"),
        *_own_node_policy(component),
        *_pod_status_policy(component),
        *_eviction_policies(component),
        *component.granted("ClusterRole", _rules(observe)),
        *component.granted(
            "Role",
            [
                {
                    **rule("apps", "daemonsets", "get"),
                    "resourceNames": [component.name, windows.name],
                }
            ],
        ),
        *sets,
    ]


def _rules(observe: bool) -> list[Manifest]:
    rules = [
        ("", "pods", "get list watch"),
        ("", "nodes", "get list watch"),
        ("", "namespaces", "list watch"),
        (
            POWER,
            "powerconfigs powerprofiles powerworkloads cstates uncores timeofdays",
            "list watch",
        ),
        (_TOPOLOGY, "noderesourcetopologies", "get create update delete"),
        (POWER, "powernodes", "get" if observe else "get create update delete"),
    ]
    if not observe:
        rules += [
            ("", "nodes/status pods/status", "patch"),
            ("", "pods/eviction", "create"),
            ("events.k8s.io", "events", "create patch"),
        ]
    return [*(rule(*each) for each in rules), WATCH_CRDS]


def _own_node_policy(component: Component) -> list[Manifest]:
    """RBAC cannot say "its own node", but the token of a pod names the node."""
    new, old = (f"{each}.metadata.?labels.orValue({{}})" for each in ("object", "oldObject"))
    same = f"k.startsWith('{RATE.partition('/')[0]}/') || {new}[?k] == {old}[?k]"
    checks = {
        "an agent may write only the objects of its own node": (
            f"(request.operation == 'DELETE' ? oldObject : object).metadata.name == {_OWN_NODE}"
        ),
        "an agent may change no label of its node but those for the TSC": (
            f"request.resource.resource != 'nodes' || {new}.all(k, {same}) && {old}.all(k, {same})"
        ),
    }
    resources = {"": "nodes/status", _TOPOLOGY: "noderesourcetopologies", POWER: "powernodes"}
    return _policy(component, "-own-node", resources, checks, {}, {})


def _pod_status_policy(component: Component) -> list[Manifest]:
    new, old = (f"{each}.metadata.?annotations.orValue({{}})" for each in ("object", "oldObject"))
    same = f"k == '{NUMA_ASSIGNMENT}' || {new}[?k] == {old}[?k]"
    others = f"status.?conditions.orValue([]).filter(c, c.type != '{PINNED}')"
    kept = "metadata.?labels", "metadata.?finalizers", "status.?phase", "status.?podIPs", others
    checks = {
        "an agent may write only to the pods on its own node": (
            f"oldObject.spec.?nodeName.orValue('?') == {_OWN_NODE}"
        ),
        "an agent may change only its own condition and annotation of a pod": " && ".join(
            [
                *(f"object.{each} == oldObject.{each}" for each in kept),
                f"{new}.all(k, {same})",
                f"{old}.all(k, {same})",
            ]
        ),
    }
    return _policy(component, "-pod-status", {"": "pods/status"}, checks, {}, {})


def _eviction_policies(component: Component) -> list[Manifest]:
    """An Eviction does not name the node, so the pods of its namespace are the parameters.

    That is slow, whoever evicts. So an agent must label its Evictions, and only those pay for it.
    """
    [(key, value)], resources = MANAGED.items(), {"": "pods/eviction"}
    labelled = {
        f"an agent may evict only with the label {key}={value}": (
            f"object.metadata.?labels.orValue({{}})[?'{key}'].orValue('') == '{value}'"
        )
    }
    classes = (
        f"params.metadata.?annotations.orValue({{}})[?'{each}'].orValue('').startsWith('reclaimed')"
        for each in CLASS_KEYS
    )
    checks = {
        "an agent may evict only the reclaimed pods on its own node": (
            "params == null || params.metadata.name != request.name || "
            f"params.spec.?nodeName.orValue('?') == {_OWN_NODE} && ({' || '.join(classes)})"
        )
    }
    kind: Manifest = {"paramKind": {"apiVersion": "v1", "kind": "Pod"}}
    which: Manifest = {
        "paramRef": {"selector": {}, "parameterNotFoundAction": "Allow"},
        "matchResources": {"objectSelector": {"matchLabels": MANAGED}},
    }
    return [
        *_policy(component, "-evictions", resources, labelled, {}, {}),
        *_policy(component, "-own-pods", resources, checks, kind, which),
    ]


def _policy(
    component: Component,
    suffix: str,
    resources: Mapping[str, str],
    checks: Mapping[str, str],
    more_policy: Manifest,
    more_binding: Manifest,
) -> list[Manifest]:
    rules = [
        {"apiGroups": [group], "apiVersions": ["*"], "operations": ["*"], "resources": [resource]}
        for group, resource in resources.items()
    ]
    user = f"system:serviceaccount:{component.namespace}:{component.name}"
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": [
            {"name": "agent", "expression": f"request.userInfo.username == '{user}'"}
        ],
        "validations": [{"expression": test, "message": text} for text, test in checks.items()],
        **more_policy,
    }
    binding = {"policyName": component.name + suffix, "validationActions": ["Deny"], **more_binding}
    return [
        component.cluster_wide(_ADMISSION, "ValidatingAdmissionPolicy", suffix, spec=policy),
        component.cluster_wide(
            _ADMISSION, "ValidatingAdmissionPolicyBinding", suffix, spec=binding
        ),
    ]
