"""The objects that run the extender: beside a cluster's own kube-scheduler, or beside a second."""

import yaml

from corelot.kube.manifests.parts import (
    EXTENDER_ADDRESS,
    METRICS,
    METRICS_PORT,
    UNPRIVILEGED,
    Component,
    Manifest,
    lease_rules,
    probe,
    replicated_pod,
    watching_rules,
)

SECOND_SCHEDULER = "corelot-kube-scheduler"

_CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
_FOLDER, _FILE = "/etc/corelot", "kube-scheduler.yaml"


def extender_objects(*, namespace: str, image: str, kube_scheduler: str) -> list[Manifest]:
    """With the image of `kube_scheduler`, this runs that too."""
    component = Component("extender", namespace)
    if kube_scheduler:
        config: Manifest = {
            "leaderElection": {"resourceNamespace": namespace, "resourceName": SECOND_SCHEDULER},
            "profiles": [{"schedulerName": SECOND_SCHEDULER}],
        }
        pod = _with_kube_scheduler(component, image, kube_scheduler)
        running = [
            *map(component.bound_to, ("system:kube-scheduler", "system:volume-scheduler")),
            *component.granted("Role", lease_rules(SECOND_SCHEDULER)),
            component.running("Deployment", pod, replicas=2),
        ]
    else:
        config = {"clientConnection": {"kubeconfig": "/etc/kubernetes/scheduler.conf"}}
        running = [component.running("DaemonSet", _on_control_plane(image))]
    text = yaml.safe_dump(scheduler_config(EXTENDER_ADDRESS) | config, sort_keys=False)
    return [
        component.namespaced("v1", "ServiceAccount"),
        *component.granted("ClusterRole", watching_rules()),
        component.namespaced("v1", "ConfigMap", data={_FILE: text}),
        *running,
    ]


def scheduler_config(address: str) -> Manifest:
    extender = {
        "urlPrefix": f"http://{address}",
        **{f"{verb}Verb": verb for verb in ("filter", "prioritize", "preempt", "bind")},
        "weight": 1,
        "nodeCacheCapable": True,
        "ignorable": True,  # So that pods are scheduled while it is down.
    }
    version, kind = "kubescheduler.config.k8s.io/v1", "KubeSchedulerConfiguration"
    return {"apiVersion": version, "kind": kind, "extenders": [extender]}


def _container(image: str, *arguments: str) -> Manifest:
    return {
        "name": "extender",
        "image": image,
        "args": ["kube", "extender", *arguments],
        **UNPRIVILEGED,
    }


def _on_control_plane(image: str) -> Manifest:
    """kube-scheduler is on the host's network there, and reaches it over loopback."""
    host, _, port = EXTENDER_ADDRESS.partition(":")
    health = {"httpGet": {"host": host, "port": int(port), "path": "/healthz"}, "timeoutSeconds": 5}
    return {
        "priorityClassName": "system-cluster-critical",
        "hostNetwork": True,
        "nodeSelector": {_CONTROL_PLANE: ""},
        "tolerations": [{"operator": "Exists"}],
        "containers": [_container(image) | {"readinessProbe": health}],
    }


def _with_kube_scheduler(component: Component, image: str, kube_scheduler: str) -> Manifest:
    extender = _container(image, METRICS) | {
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        "livenessProbe": probe("/metrics", seconds=10, failures=6),
        "readinessProbe": probe("/healthz", seconds=10, failures=3),
    }
    scheduler = {
        "name": "kube-scheduler",
        "image": kube_scheduler,
        "command": ["kube-scheduler", f"--config={_FOLDER}/{_FILE}", "--secure-port=0"],
        "volumeMounts": [{"name": "config", "mountPath": _FOLDER, "readOnly": True}],
        **UNPRIVILEGED,
    }
    volumes = [{"name": "config", "configMap": {"name": component.name}}]
    return replicated_pod([extender, scheduler], component.labels) | {"volumes": volumes}
