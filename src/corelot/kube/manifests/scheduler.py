"""The objects that run the scheduler, with no more rights than it uses."""

from collections.abc import Mapping

from corelot.kube.manifests.parts import METRICS_PORT, Component, Manifest, probe, rule

NAME = "corelot-scheduler"


def scheduler_objects(
    *, namespace: str, image: str, node_selector: Mapping[str, str], tsc_labels: bool
) -> list[Manifest]:
    component = Component("scheduler", namespace)
    rules = [
        rule("", "pods", "get list watch"),
        rule("", "nodes namespaces persistentvolumes persistentvolumeclaims", "list watch"),
        rule("topology.node.k8s.io", "noderesourcetopologies", "list watch"),
        rule("", "pods/binding", "create"),
        rule("", "pods/status", "patch"),
        rule("events.k8s.io", "events", "create patch"),
    ]
    arguments = [f"--namespace={namespace}", f"--metrics=0.0.0.0:{METRICS_PORT}"]
    arguments += [f"--node-selector={key}={value}" for key, value in node_selector.items()]
    if tsc_labels:
        arguments.append("--tsc-labels")
        rules.append(rule("", "nodes", "patch"))
        rules.append(rule("kubevirt.io", "virtualmachineinstances kubevirts", "list watch"))
    lease = [
        rule("coordination.k8s.io", "leases", "create"),
        {**rule("coordination.k8s.io", "leases", "get update"), "resourceNames": [NAME]},
    ]
    return [
        component.namespaced("v1", "ServiceAccount"),
        *component.granted("ClusterRole", rules),
        *component.granted("Role", lease),
        component.running("Deployment", _pod(image, arguments, component.labels), replicas=2),
    ]


def _pod(image: str, arguments: list[str], labels: Mapping[str, str]) -> Manifest:
    container = {
        "name": "scheduler",
        "image": image,
        "args": ["kube", "scheduler", *arguments],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        # A large round holds the process for seconds.
        "livenessProbe": probe("/livez", seconds=10, failures=6),
        "readinessProbe": probe("/healthz", seconds=10, failures=3),
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65534,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    apart = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": apart}
        ]
    }
    return {
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "affinity": {"podAntiAffinity": preferred},
        "containers": [container],
    }
