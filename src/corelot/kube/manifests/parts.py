"""What the objects of the scheduler and of the agent have in common."""

from typing import NamedTuple

Manifest = dict[str, object]

METRICS_PORT = 9464
_RBAC = "rbac.authorization.k8s.io"


class Component(NamedTuple):
    """The objects that the scheduler and the agent each need: an account, and its roles."""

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
        account = {"kind": "ServiceAccount", "name": self.name, "namespace": self.namespace}
        role = {"apiGroup": _RBAC, "kind": kind, "name": self.name}
        return [
            make(f"{_RBAC}/v1", kind, rules=rules),
            make(f"{_RBAC}/v1", f"{kind}Binding", roleRef=role, subjects=[account]),
        ]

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
