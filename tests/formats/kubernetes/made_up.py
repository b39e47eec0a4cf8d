"""Kubernetes objects for tests, and the ways to read them."""

import json
from pathlib import Path

import pytest

from corelot.auction.running_instances import account_running
from corelot.formats.kubernetes.cluster import read_objects
from corelot.formats.text.documents import parse_documents
from corelot.model.errors import InputError

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def read(*objects, other_nodes=()):
    return read_text(
        json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}), other_nodes
    )


def read_text(text, other_nodes=()):
    return read_objects(parse_documents(text.encode(), "cluster.yaml", Path()), other_nodes)


def refusal(*objects, **options):
    with pytest.raises(InputError) as caught:
        read(*objects, **options)
    return str(caught.value)


def workload(**spec):
    [item] = read(pod(**spec)).pending
    return item.workload


def pending(*objects, **options):
    return [item.name for item in read(*objects, **options).pending]


def node_state(*objects):
    """Return the only node's node state, with everything that runs in it."""
    cluster = read(*objects)
    [node_info], misfits = account_running(cluster.nodes, cluster.running)
    assert not misfits
    return node_info.node_state


def container(cpu=None, *, name="app", requests=None, limits=None, **more):
    requests = requests or (cpu and {"cpu": cpu})
    return {"name": name, "resources": {"requests": requests, "limits": limits}, **more}


def guaranteed(cpu, memory="1Gi", **more):
    return container(limits={"cpu": cpu, "memory": memory}, **more)


def sidecar(cpu=None, **more):
    return container(cpu, restartPolicy="Always", **more)


def owned_by(kind, name):
    return {"ownerReferences": [{"kind": kind, "name": name, "controller": True}]}


def pod(name="p", *, meta=None, labels=None, annotations=None, status=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, "annotations": annotations, **(meta or {})},
        "spec": {"containers": [container()], **spec},
        "status": status,
    }


def controller(kind, name="web", *, meta=None, pod_spec=None, status=None, **spec):
    labels = {"app": name.partition("-")[0]}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [container()], **(pod_spec or {})},
    }
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name, **(meta or {})},
        "spec": {"selector": {"matchLabels": labels}, "template": template, **spec},
        "status": status,
    }


def node(name="a", *, labels=None, capacity=None, allocatable=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": spec,
        "status": {
            "capacity": capacity or {"cpu": 16, "memory": "64Gi"},
            "allocatable": allocatable,
        },
    }


def topology(*zones, name="a", **more):
    """Each zone maps a resource to its capacity, allocatable and available amounts."""
    columns = ("name", "capacity", "allocatable", "available")
    return {
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": {"name": name},
        "zones": [
            {
                "name": f"node-{number}",
                "type": "Node",
                "resources": [dict(zip(columns, (k, *v), strict=True)) for k, v in zone.items()],
            }
            for number, zone in enumerate(zones)
        ],
        **more,
    }
