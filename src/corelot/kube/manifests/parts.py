"""What the objects of all components have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Manifest = dict[str, object]

METRICS_PORT = 9464
METRICS = f"--metrics=[::]:{METRICS_PORT}"
EXTENDER_ADDRESS = "127.0.0.1:9465"
MANAGED = {"app.kubernetes.io/managed-by": "corelot"}
"""The label on what an agent creates."""

_RBAC = "rbac.authorization.k8s.io"


class Component(NamedTuple):
    """The objects that each component needs: an account, and its roles."""

    role: str
    namespace: str

    @property
    def name(self) -> str:
        return f"corelot-{self.role}"

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "corelot", "app.kubernetes.io/component": self.role}

    def namespaced(self, api_version: str, kind: str, **body: object) -> Manifest:
        metadata = {"name": self.name, "namespace": self.namespace, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def cluster_wide(
        self, api_version: str, kind: str, suffix: str = "", **body: object
    ) -> Manifest:
        metadata = {"name": self.name + suffix, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def granted(self, kind: str, rules: list[Manifest]) -> list[Manifest]:
        """Return a Role or a ClusterRole, and its binding to this component's account."""
        make = self.namespaced if kind == "Role" else self.cluster_wide
        binding = self._binding(kind, self.name)
        return [
            make(f"{_RBAC}/v1", kind, rules=rules),
            make(f"{_RBAC}/v1", f"{kind}Binding", **binding),
        ]

    def bound_to(self, role: str) -> Manifest:
        """Return a binding to one of Kubernetes' own ClusterRoles."""
        suffix, binding = role.replace("system:", "-as-"), self._binding("ClusterRole", role)
        return self.cluster_wide(f"{_RBAC}/v1", "ClusterRoleBinding", suffix, **binding)

    def _binding(self, kind: str, role: str) -> dict[str, Any]:
        account = {"kind": "ServiceAccount", "name": self.name, "namespace": self.namespace}
        return {"roleRef": {"apiGroup": _RBAC, "kind": kind, "name": role}, "subjects": [account]}

    def running(self, kind: str, pod: Manifest, **more: object) -> Manifest:
        """Return a Deployment or a DaemonSet."""
        template = {
            "metadata": {"labels": self.labels},
            "spec": {"serviceAccountName": self.name, **pod},
        }
        spec = {**more, "selector": {"matchLabels": self.labels}, "template": template}
        return self.namespaced("apps/v1", kind, spec=spec)


def rule(group: str, resources: str, verbs: str) -> Manifest:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


def probe(path: str, *, seconds: int, failures: int) -> Manifest:
    request = {"path": path, "port": "metrics"}
    return {"httpGet": request, "timeoutSeconds": seconds, "failureThreshold": failures}


def watching_rules() -> list[Manifest]:
    """Return the rights to follow the cluster and to bind pods."""
    return [
        rule("", "pods", "get list watch"),
        rule("", "nodes namespaces persistentvolumeclaims", "list watch"),
        rule("topology.node.k8s.io", "noderesourcetopologies", "list watch"),
        rule("policy", "poddisruptionbudgets", "list watch"),
        rule("", "pods/binding", "create"),
        rule("", "pods/status", "patch"),
        WATCH_CRDS,
    ]


def lease_rules(name: str) -> list[Manifest]:
    return [
        rule("coordination.k8s.io", "leases", "create"),
        {**rule("coordination.k8s.io", "leases", "get update"), "resourceNames": [name]},
    ]


def replicated_pod(containers: list[Manifest], labels: Mapping[str, str]) -> Manifest:
    """Return the spec of a pod whose replicas keep apart."""
    apart = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    preferred = [{"weight": 100, "podAffinityTerm": apart}]
    return {
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "affinity": {
            "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        },
        "containers": containers,
    }


WATCH_CRDS = rule("apiextensions.k8s.io", "customresourcedefinitions", "watch")
UNPRIVILEGED: Manifest = {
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
"""Fields of a container."""
