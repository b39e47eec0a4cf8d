"""The extender, called by a real kube-scheduler. Of each agent, only its report is there."""

import json
import ssl
import subprocess
import sys
import urllib.request
from collections import Counter

import pytest

from tests.lab.control_plane import MERGE, free_port
from tests.lab.kube_cluster import (
    NODES,
    PODS,
    Cluster,
    bound_to_numa,
    node,
    node_of,
    numa_assignment_of,
    pod,
    topology,
)
from tests.support.live import eventually

STOCK = {"scheduler": "default-scheduler"}
TOPOLOGIES = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"


@pytest.fixture(scope="module")
def _cluster():
    with Cluster() as cluster:
        cluster.install("--crds", "topology")
        cluster.port = free_port()
        cluster.extender = cluster.start_extender(cluster.port)
        cluster.start_extended_scheduler(cluster.port)
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    for collection in (PODS, NODES, TOPOLOGIES):
        _cluster.remove(collection)
    assert "Traceback" not in _cluster.extender.log(), _cluster.extender.log()


def call(port, verb, body, tls=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}/{verb}"
    with urllib.request.build_opener(*handlers).open(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def add_agents(cluster, cells, *names):
    cluster.create(*(topology(name, *cells) for name in names))
    cluster.create(*(node(name, sum(cells)) for name in names))
    asked = {"Pod": bound_to_numa("look", 1), "NodeNames": names}
    eventually(lambda: len(call(cluster.port, "filter", asked)["NodeNames"]) == len(names))


def test_no_two_pods_get_the_same_room(cluster):
    add_agents(cluster, (8, 8), "a", "b", "c")
    cluster.create(node("plain", 64))
    names = [f"p{number}" for number in range(9)]
    cluster.create(*(bound_to_numa(name, 5, **STOCK) for name in names))
    outcomes = cluster.until_decided(*names)
    bound = [each for each in cluster.pods().values() if node_of(each)]
    assert Counter((node_of(p), *numa_assignment_of(p)) for p in bound) == {
        (n, c): 1 for n in "abc" for c in "01"
    }
    assert all("required-plugins.noderesource.dev" in p["metadata"]["annotations"] for p in bound)
    why = next(each for each in outcomes if len(each) > 1)
    assert "needs 5 free CPUs and 1Gi of memory on one NUMA node; node 0 has 3" in why
    assert "no corelot agent enforces there" in why
    cluster.remove(f"{PODS}/{bound[0]['metadata']['name']}")
    eventually(lambda: cluster.load().total() == 6)


def test_it_binds_only_what_it_has_just_admitted(cluster):
    add_agents(cluster, (4, 4), "a", "b")
    cluster.create(*(bound_to_numa(name, 3, scheduler="nobody") for name in "xyz"))
    pods = cluster.pods()

    def bind(name, to):
        asked = {
            "PodName": name,
            "PodNamespace": "default",
            "PodUID": pods[name]["metadata"]["uid"],
        }
        return call(cluster.port, "bind", asked | {"Node": to})["Error"]

    assert "has not just admitted" in bind("x", "a")
    # No bind comes in time, so the first two keep their room.
    asked = ({"Pod": pods[name], "NodeNames": ["a"]} for name in "xyz")
    assert [call(cluster.port, "filter", each)["NodeNames"] for each in asked] == [["a"], ["a"], []]
    assert "has not just admitted" in bind("x", "b")
    assert "has not just admitted" in bind("z", "a")
    assert [bind("y", "a"), bind("x", "a")] == ["", ""]
    assert cluster.load() == {"a": 2}


def test_preemption_frees_a_whole_numa_node(cluster):
    """kube-scheduler alone would take one victim, and leave the free CPUs on two NUMA nodes."""
    add_agents(cluster, (8, 8), "a")
    for name, cpu in (("w", 5), ("x", 5), ("y", 2), ("z", 2)):
        cluster.create(bound_to_numa(name, cpu, **STOCK))
        cluster.until_bound(name)
    cluster.create(bound_to_numa("urgent", 7, priorityClassName="system-cluster-critical", **STOCK))

    def victims():
        return [p for p in cluster.pods().values() if "deletionTimestamp" in p["metadata"]]

    first, second = eventually(victims, lambda found: len(found) == 2)
    assert numa_assignment_of(first).keys() == numa_assignment_of(second).keys()
    cluster.each(cluster.remove, [f"{PODS}/{each['metadata']['name']}" for each in (first, second)])
    assert cluster.until_bound("urgent") == "a"
    assert numa_assignment_of(cluster.pods()["urgent"]).keys() == numa_assignment_of(first).keys()


def test_priority_comes_from_the_class_alone_and_beats_a_lower_nomination(cluster):
    add_agents(cluster, (4,), "a")
    cluster.create(bound_to_numa("low", 4, scheduler="nobody"))
    cluster.request("PATCH", f"{PODS}/low/status", {"status": {"nominatedNodeName": "a"}}, MERGE)
    cluster.create(bound_to_numa("peer", 4, **STOCK))
    assert "needs 4" in cluster.until_decided("peer")[0]
    cluster.create(bound_to_numa("high", 4, priorityClassName="system-cluster-critical", **STOCK))
    assert cluster.until_decided("high") == ["a"]
    cluster.remove(f"{PODS}/low")
    boastful = bound_to_numa("boastful", 4)
    boastful["metadata"]["annotations"]["corelot/priority"] = "2100000000"
    asked = {"Pod": boastful, "NodeNameToMetaVictims": {"a": {"Pods": []}}}
    assert call(cluster.port, "preempt", asked) == {"NodeNameToMetaVictims": {}}


def test_what_a_reclaimed_pod_only_states_keeps_out_no_other(cluster):
    add_agents(cluster, (8,), "a")
    stated = {"corelot/qos": "reclaimed", "corelot/numa": "bind", "corelot/memory": "256Gi"}
    cluster.create(pod("batch", 0, annotations=stated, **STOCK))
    assert cluster.until_decided("batch") == ["a"]
    cluster.create(bound_to_numa("db", 2, **STOCK))
    assert cluster.until_decided("db") == ["a"]


def test_a_pod_that_waits_for_its_volume_keeps_its_room(cluster):
    add_agents(cluster, (8, 4), "a")
    late = {
        "metadata": {"name": "late"},
        "provisioner": "disk.example.com",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    cluster.request("POST", "/apis/storage.k8s.io/v1/storageclasses", late)
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": "late"}
    wanted = {**common, "resources": {"requests": {"storage": "1Gi"}}}
    cluster.request("POST", CLAIMS, {"metadata": {"name": "data"}, "spec": wanted})
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    cluster.create(bound_to_numa("db", 6, volumes=volumes, **STOCK))
    eventually(lambda: "selected-node" in json.dumps(cluster.get(f"{CLAIMS}/data")))
    cluster.create(bound_to_numa("rival", 5, **STOCK))
    assert "whose bind is under way" in cluster.until_decided("rival")[0]
    csi = {"driver": "disk.example.com", "volumeHandle": "made"}
    volume = {
        "metadata": {"name": "made"},
        "spec": {**common, "capacity": {"storage": "1Gi"}, "csi": csi},
    }
    cluster.request("POST", "/api/v1/persistentvolumes", volume)
    done = {
        "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": {"volumeName": "made"},
    }
    cluster.request("PATCH", f"{CLAIMS}/data", done, MERGE)
    cluster.until_bound("db")
    assert [*numa_assignment_of(cluster.pods()["db"])] == ["0"]


def test_a_pod_with_a_resource_claim_is_bound_and_aligned(cluster):
    add_agents(cluster, (4, 4), "a", "b")
    api = "/apis/resource.k8s.io/v1"
    pool = {"name": "b", "generation": 1, "resourceSliceCount": 1}
    devices = {
        "driver": "gpu.example.com",
        "nodeName": "b",
        "pool": pool,
        "devices": [{"name": "gpu0"}],
    }
    asked = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}}
    for path, spec in (
        ("deviceclasses", {}),
        ("resourceslices", devices),
        ("namespaces/default/resourceclaims", asked),
    ):
        cluster.request("POST", f"{api}/{path}", {"metadata": {"name": "gpu"}, "spec": spec})
    claims = [{"name": "gpu", "resourceClaimName": "gpu"}]
    cluster.create(bound_to_numa("train", 3, resourceClaims=claims, **STOCK))
    assert cluster.until_bound("train") == "b"
    assert len(numa_assignment_of(cluster.pods()["train"])) == 1


def test_a_waiting_pod_is_tried_again_when_an_agent_appears(cluster):
    cluster.create(node("a"), bound_to_numa("db", 2, **STOCK))
    eventually(lambda: "no corelot agent" in cluster.until_decided("db")[0])
    cluster.create(topology("a", 8))
    assert cluster.until_bound("db") == "a"


def test_a_pod_is_tried_again_although_it_was_offered_the_same_sample_twice(cluster):
    add_agents(cluster, (8,), "a")
    cluster.create(bound_to_numa("x", 1, scheduler="nobody"))
    asked = {"Pod": cluster.pods()["x"], "NodeNames": [f"plain{n}" for n in range(100)]}

    def retried():
        return cluster.pods()["x"]["metadata"]["annotations"].get("scheduler.corelot/retry")

    for _ in range(3):
        before = retried()
        assert call(cluster.port, "filter", asked)["NodeNames"] == []
        eventually(retried, lambda now, before=before: now != before)


def test_a_pod_reaches_the_one_agent_of_a_cluster_that_kube_scheduler_only_samples(cluster):
    cluster.create(*(node(f"plain{number}") for number in range(400)))
    add_agents(cluster, (8,), "a")
    for name in "xyz":
        cluster.create(bound_to_numa(name, 1, **STOCK))
    eventually(lambda: cluster.load() == {"a": 3}, patience=60)


def test_annotations_get_past_no_quota(cluster):
    add_agents(cluster, (8, 8), "a")
    asked = {"hog": {"corelot/cpu": "15.5"}, "whole": {"corelot/numa": "exclusive"}}
    cluster.create(
        *(pod(name, guaranteed=True, annotations=each, **STOCK) for name, each in asked.items())
    )
    hog, whole = cluster.until_decided("hog", "whole")
    assert ("more than its containers request" in hog, "so request 8" in whole) == (True, True)


def test_plain_pods_are_scheduled_while_it_is_down(cluster):
    cluster.extender.terminate()
    assert cluster.extender.wait() == 0
    cluster.create(node("a"), pod("web", **STOCK))
    assert cluster.until_bound("web") == "a"
    cluster.extender = cluster.start_extender(cluster.port)


def test_with_certificates_it_serves_only_clients_that_have_one(cluster):
    port, (cert, key) = free_port(), (cluster.folder / f"tls.{each}" for each in ("crt", "key"))
    flags = (
        "--kubeconfig",
        cluster.kubeconfig,
        "--listen",
        str(port),
        "--tls-cert",
        cert,
        "--tls-key",
        key,
    )
    command = [sys.executable, "-m", "corelot", "kube", "extender", *flags, "--client-ca", cert]
    tls, asked = ssl.create_default_context(cafile=cert), {"Pod": pod("web"), "NodeNames": ["a"]}
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "extends kube-scheduler" in process.stderr.readline()
            with pytest.raises(OSError, match=r"certificate|closed|reset|EOF"):
                call(port, "filter", asked, tls)
            tls.load_cert_chain(cert, key)
            assert call(port, "filter", asked, tls)["NodeNames"] == ["a"]
        finally:
            process.kill()
