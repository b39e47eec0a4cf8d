"""Preferences and attach limits, from Kubernetes objects to the plan."""

from collections import Counter

import pytest

from tests.lab.kube_cluster import node, pod

HOST, PREFERRED = "kubernetes.io/hostname", "preferredDuringSchedulingIgnoredDuringExecution"


@pytest.fixture(params=["spread", "pack"])
def nodes_of(request, plan):
    def place(*objects, status=0):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        found = plan(listed, {"auction": {"strategy": request.param}}, status=status)
        refusals = {name: each["message"] for name, each in found["unplaced"].items()}
        return {name: each["node"] for name, each in found["placed"].items()} | refusals

    return place


def labelled(value, app):
    value["metadata"]["labels"] = {"app": app}
    return value


def rule(app, key=HOST):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}


def preferring(kind, app):
    return {kind: {PREFERRED: [{"weight": 100, "podAffinityTerm": rule(app)}]}}


def test_preferred_nodes_fill_in_the_order_of_their_weights(nodes_of):
    terms = [
        {
            "weight": weight,
            "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": [name]}]},
        }
        for weight, name in ((10, "b"), (50, "c"), (90, "d"))
    ]
    pods = (pod(f"p{n}", 2, affinity={"nodeAffinity": {PREFERRED: terms}}) for n in range(5))
    found = nodes_of(node("a", 64), *(node(name, 4) for name in "bcd"), *pods)
    assert Counter(found.values()) == {"d": 2, "c": 2, "b": 1}


def test_pods_of_different_owners_keep_apart_while_they_can(nodes_of):
    pods = (
        labelled(pod(f"p{n}", affinity=preferring("podAntiAffinity", "db")), "db") for n in range(4)
    )
    found = nodes_of(node("big", 64), node("a"), node("b"), *pods)
    assert sorted(Counter(found.values()).values()) == [1, 1, 2]


def test_preferred_affinity_counts_in_both_directions(nodes_of):
    cache = labelled(pod("cache", nodeName="c", affinity=preferring("podAffinity", "api")), "cache")
    web = pod("web", affinity=preferring("podAffinity", "cache"))
    found = nodes_of(node("a", 64), node("c"), cache, web, labelled(pod("api"), "api"))
    assert (found["web"], found["api"]) == ("c", "c")


def test_a_soft_spread_goes_by_its_key(nodes_of):
    spread = [{"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", **rule("web", "rack")}]
    racks = {"a": "1", "b": "1", "c": "1", "d": "2", "e": "3"}
    nodes = (node(name, 64 if rack == "1" else 8, {"rack": rack}) for name, rack in racks.items())
    pods = (labelled(pod(f"p{n}", topologySpreadConstraints=spread), "web") for n in range(3))
    assert sorted(map(racks.get, nodes_of(*nodes, *pods).values())) == ["1", "2", "3"]


def test_a_soft_taint_is_the_last_resort(nodes_of):
    leaving = node("leaving", 64) | {
        "spec": {"taints": [{"key": "old", "effect": "PreferNoSchedule"}]}
    }
    found = nodes_of(leaving, node("a", 2), *(pod(f"p{n}") for n in range(3)))
    assert Counter(found.values()) == {"a": 2, "leaving": 1}


def test_a_cordon_is_called_a_cordon(nodes_of):
    nodes = (node(name) | {"spec": {"unschedulable": True}} for name in "ab")
    found = nodes_of(*nodes, pod("p"), status=1)
    assert found["p"].endswith("(2 cordoned); on the nearest miss, a: the machine is cordoned")


def test_a_driver_attaches_only_so_many_volumes_and_a_shared_one_counts_once(nodes_of):
    def disk(name):
        spec = {"csi": {"driver": "disk", "volumeHandle": name}}
        yield {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": spec,
        }
        yield {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": {"volumeName": name},
        }

    def using(name, claim, **spec):
        return pod(
            name, volumes=[{"name": "d", "persistentVolumeClaim": {"claimName": claim}}], **spec
        )

    limit = {"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": "a"}}
    limit["spec"] = {"drivers": [{"name": "disk", "allocatable": {"count": 2}}]}
    disks = [each for name in ("x", "y", "own-scratch") for each in disk(name)]
    own = pod("own", nodeName="a", volumes=[{"name": "scratch", "ephemeral": {}}])
    pods = using("old", "x", nodeName="a"), own, using("same", "x"), using("other", "y")
    found = nodes_of(node("a"), limit, *disks, *pods, status=1)
    assert (found["same"], found["other"]) == (
        "a",
        "needs 1 volume of disk; the machine can attach 0 more",
    )
