"""The objects that run the scheduler, with no more rights than it uses."""

from collections.abc import Mapping

from corelot.kube.manifests.parts import (
    METRICS,
    METRICS_PORT,
    UNPRIVILEGED,
    Component,
    Manifest,
    lease_rules,
    probe,
    replicated_pod,
    rule,
    watching_rules,
)

NAME = "corelot-scheduler"


def scheduler_objects(
    *, namespace: str, image: str, node_selector: Mapping[str, str], tsc_labels: bool
) -> list[Manifest]:
    component = Component("scheduler", namespace)
    rules = [
        *watching_rules(),
        rule("", "persistentvolumes", "list watch"),
        rule("storage.k8s.io", "csinodes", "list watch"),
        rule("scheduling.x-k8s.io", "podgroups", "list watch"),
        rule("scheduling.volcano.sh", "podgroups", "list watch"),
        rule("", "pods/eviction", "create"),
        rule("events.k8s.io", "events", "create patch"),
    ]
    arguments = [f"--namespace={namespace}", METRICS]
    arguments += [f"--node-selector={key}={value}" for key, value in node_selector.items()]
    if tsc_labels:
        arguments.append("--tsc-labels")
        rules.append(rule("", "nodes", "patch"))
        rules.append(rule("kubevirt.io", "virtualmachineinstances kubevirts", "list watch"))
    return [
        component.namespaced("v1", "ServiceAccount"),
        *component.granted("ClusterRole", rules),
        *component.granted("Role", lease_rules(NAME)),
        component.running("Deployment", _pod(image, arguments, component.labels), replicas=2),
    ]


def _pod(image: str, arguments: list[str], labels: Mapping[str, str]) -> Manifest:
    container: Manifest = {
        "name": "scheduler",
        "image": image,
        "args": ["kube", "scheduler", *arguments],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        # A large round holds the process for seconds.
        "livenessProbe": probe("/livez", seconds=10, failures=6),
        "readinessProbe": probe("/healthz", seconds=10, failures=3),
        **UNPRIVILEGED,
    }
    return replicated_pod([container], labels)
