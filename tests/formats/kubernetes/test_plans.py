"""Plans for new volumes, devices by NUMA node, label keys and disruption budgets."""

import pytest

from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.model.workload import Workload
from tests.formats.kubernetes.made_up import (
    REQUIRED,
    controller,
    guaranteed,
    node,
    owned_by,
    pod,
    topology,
)

ZONE = "topology.kubernetes.io/zone"
NODES = [node(name, labels={ZONE: name}) for name in "ab"]
DATA = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
DATABASE = controller(
    "StatefulSet", "db", replicas=2, volumeClaimTemplates=[{"metadata": {"name": "data"}}]
)


def listed(*objects):
    return {"apiVersion": "v1", "kind": "List", "items": objects}


def core(kind, name, **spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def default_class(**body):
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    metadata = {"name": "fast", "annotations": default}
    return {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, **body}


def volume_in(zone, name="v", **spec):
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}
    reach = {"required": {"nodeSelectorTerms": [term]}}
    return core("PersistentVolume", name, nodeAffinity=reach, **spec)


def nodes_in(found):
    return {name: entry["node"] for name, entry in found["placed"].items()}


@pytest.mark.parametrize(
    "work",
    [
        [DATABASE],
        [controller("Deployment", pod_spec=DATA), core("PersistentVolumeClaim", "data")],
        [controller("Job", pod_spec={"volumes": [{"name": "tmp", "ephemeral": {}}]})],
        [pod(volumes=[{"name": "tmp", "ephemeral": {}}])],
    ],
)
def test_a_new_disk_follows_its_class_or_is_taken_to_be_in_reach(cli, plan, work):
    assert "new disks are taken to be within reach" in cli("plan", listed(*NODES, *work)).err
    in_b = default_class(
        allowedTopologies=[{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]
    )
    assert set(nodes_in(plan(listed(*NODES, in_b, *work))).values()) == {"b"}


def test_a_statefulsets_pod_returns_to_its_claim(plan):
    kept = core("PersistentVolumeClaim", "data-db-0", volumeName="v"), volume_in("b")
    assert nodes_in(plan(listed(*NODES, DATABASE, *kept))) == {"db.0": "b", "db.1": "a"}


def test_each_local_volume_serves_one_claim(plan):
    local = default_class(provisioner="kubernetes.io/no-provisioner")
    only = volume_in("b", storageClassName="fast")
    found = plan(listed(*NODES, DATABASE, local, only), status=1)
    assert nodes_in(found) == {"db.0": "b"}
    assert "needs an unclaimed volume" in found["unplaced"]["db.1"]["message"]


def test_a_local_volume_is_chosen_with_the_node(plan):
    term = {"topologyKey": ZONE, "labelSelector": {}}
    apart = {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}
    claims = [{"metadata": {"name": "data"}}]
    database = controller(
        "StatefulSet", "db", replicas=2, pod_spec=apart, volumeClaimTemplates=claims
    )
    volumes = [volume_in(zone, f"v{n}") for n, zone in enumerate("aabb")]
    assert sorted(nodes_in(plan(listed(*NODES, database, *volumes))).values()) == ["a", "b"]


@pytest.mark.parametrize(
    ("in_a", "in_b", "others"),
    [
        ({"capacity": {"storage": "1Gi"}}, {"capacity": {"storage": "1Ti"}}, []),
        ({}, {"claimRef": {"name": "data", "namespace": "default"}}, []),
        ({"claimRef": {"name": "other"}}, {}, []),
        ({}, {}, [core("PersistentVolumeClaim", "other", volumeName="va")]),
    ],
)
def test_a_claim_gets_only_a_volume_that_it_can_have(plan, in_a, in_b, others):
    claim = core("PersistentVolumeClaim", "data", resources={"requests": {"storage": "9Gi"}})
    volumes = volume_in("a", "va", **in_a), volume_in("b", "vb", **in_b)
    assert nodes_in(plan(listed(*NODES, pod(**DATA), claim, *volumes, *others))) == {"p": "b"}


@pytest.mark.parametrize(("mode", "nodes"), [("ReadWriteOnce", 1), ("ReadWriteMany", 2)])
def test_replicas_that_share_a_new_disk(plan, mode, nodes):
    claim = core("PersistentVolumeClaim", "data", accessModes=[mode])
    found = plan(listed(*NODES, controller("Deployment", replicas=2, pod_spec=DATA), claim))
    assert len(set(nodes_in(found).values())) == nodes


def test_a_vm_follows_its_volume(plan):
    vm = core("VirtualMachineInstance", "vm", domain={"memory": {"guest": "1Gi"}}, **DATA)
    disk = core("PersistentVolumeClaim", "data"), volume_in("b")
    assert nodes_in(plan(listed(*NODES, vm | {"apiVersion": "kubevirt.io/v1"}, *disk))) == {
        "vm": "b"
    }


@pytest.mark.parametrize(
    ("spec", "is_work"),
    [
        ({"predictor": {"containers": [{"image": "x"}]}}, True),
        ({"rules": [{"validate": {"template": {"containers": [{"image": "*"}]}}}]}, False),
    ],
)
def test_containers_make_an_unknown_kind_work_unless_they_are_a_policys(plan, spec, is_work):
    other = core("Other", "x", **spec) | {"apiVersion": "example.com/v1"}
    assert bool(plan(listed(*NODES, other), status=int(is_work))["unplaced"]) == is_work


def test_a_selector_beside_the_templates_spec_is_refused(cli):
    slipped = controller("Deployment")
    slipped["spec"]["template"]["nodeSelector"] = {ZONE: "a"}
    assert "move it into the template's spec" in cli("plan", listed(slipped), status=2).err


def test_a_pod_that_waits_does_not_count_as_available(plan):
    budget = core("PodDisruptionBudget", "b", selector={}, minAvailable=1)
    pods = pod("runs", nodeName="a"), pod("waits", nodeSelector={ZONE: "c"})
    found = plan(listed(*NODES, *pods, budget | {"apiVersion": "policy/v1"}), "--drain=a", status=1)
    assert found["unplaced"]["runs"]["reason"] == "disruption_budget"


def test_bound_pods_go_to_the_numa_node_whose_devices_are_free(plan):
    def training(name, **spec):
        container = guaranteed("2")
        container["resources"]["limits"]["a.io/gpu"] = 2
        return pod(name, annotations={"corelot/numa": "bind"}, containers=[container], **spec)

    zones = [{"cpu": (8, 8, 8), "a.io/gpu": (2, 2, free)} for free in (0, 2)]
    machine = node(capacity={"cpu": 16, "memory": "64Gi", "a.io/gpu": 4}), topology(*zones)
    found = plan(listed(*machine, training("old", nodeName="a"), training("p")))
    assert (found["placed"]["p"]["numa"], "message" in found["placed"]["old"]) == ("1", False)


def test_mismatch_label_keys_count_beside_the_same_key_in_the_selector(plan):
    others = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
    term = {"topologyKey": ZONE, "labelSelector": others, "mismatchLabelKeys": ["app"]}
    apart = {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}
    found = plan(listed(*NODES, controller("Deployment", replicas=3, pod_spec=apart)))
    assert len(found["placed"]) == 3


def test_a_chain_of_affinities_is_placed_from_its_end(plan):
    def link(number):
        term = {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"n": str(number + 1)}}}
        near = {"podAffinity": {REQUIRED: [term]}} if number < 5 else None
        return pod(f"p{number}", labels={"n": str(number)}, affinity=near)

    assert [*nodes_in(plan(listed(*NODES, *map(link, range(6))))).values()] == ["a"] * 6


@pytest.mark.parametrize(
    ("budgets", "moves"),
    [
        ([{"minAvailable": 1}], True),
        ([{"minAvailable": 2}], False),
        ([{"minAvailable": "51%"}], False),
        ([{"maxUnavailable": "1%"}], True),
        ([{"maxUnavailable": 0}], False),
        ([{"maxUnavailable": 0, "selector": {"matchLabels": {"app": "db"}}}], True),
        ([{"minAvailable": 1, "status": {"disruptionsAllowed": 0, "expectedPods": 2}}], False),
        ([{"minAvailable": 1, "status": {"disruptionsAllowed": 0, "expectedPods": 0}}], True),
        ([{"minAvailable": 1}, {"maxUnavailable": 1}], False),
    ],
)
def test_a_budget_that_lets_no_pod_go_forbids_a_drain(plan, budgets, moves):
    head = {"apiVersion": "policy/v1"}
    objects = [
        core("PodDisruptionBudget", f"b{n}", **{"selector": {}, **spec})
        | head
        | {"status": spec.get("status")}
        for n, spec in enumerate(budgets)
    ]
    owner = owned_by("ReplicaSet", "web")
    pods = [pod(f"on-{name}", nodeName=name, meta=owner) for name in "ab"]
    found = plan(listed(*NODES, *pods, *objects), "--drain", "a", status=int(not moves))
    reasons = {name: entry["reason"] for name, entry in found["unplaced"].items()}
    assert reasons == ({} if moves else {"on-a": "disruption_budget"})


def test_outside_a_plan_a_claim_that_is_not_bound_holds_its_pod_back():
    index = VolumeIndex()
    index.learn(Key(Kind.CLAIM, "default", "data"), core("PersistentVolumeClaim", "data"))
    found = index.with_volumes(Workload(name="db"), "default", ("data",))
    assert "data is not bound" in found.constraints.unsupported[0]
