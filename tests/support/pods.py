"""Pods as a user writes them, and as our scheduler binds them."""

from corelot.formats.kubernetes.scheduler_contract import NUMA_ASSIGNMENT, write_assignment

IMAGE = "localhost/busybox:1"


def container(name, cpu=None, *, limit=True, **more):
    """With a limit it suits a Guaranteed pod."""
    amounts = {"cpu": str(cpu), "memory": "32Mi"} if cpu else {}
    resources = {"requests": amounts, "limits": amounts if limit else {}}
    return {"name": name, "image": IMAGE, "resources": resources, **more}


def sidecar(name, cpu=None):
    return container(name, cpu, restartPolicy="Always")


def pod(name, *containers, init=(), scheduler="corelot", annotations=None, **ours):
    """Keywords become annotations under `corelot/`."""
    written = {f"corelot/{key.replace('_', '-')}": str(value) for key, value in ours.items()}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "default",
            "annotations": written | (annotations or {}),
        },
        "spec": {
            "schedulerName": scheduler,
            "initContainers": list(init),
            "containers": list(containers or [container("app")]),
        },
    }


def bound(value, node, millicores=None):
    """`millicores` are the promise, by NUMA node."""
    value["spec"]["nodeName"] = node
    if value["spec"]["schedulerName"] == "corelot":
        numa_assignment = {numa: {"cpu": count} for numa, count in (millicores or {}).items()}
        value["metadata"]["annotations"].setdefault(
            NUMA_ASSIGNMENT, write_assignment(node, numa_assignment)
        )
    return value
