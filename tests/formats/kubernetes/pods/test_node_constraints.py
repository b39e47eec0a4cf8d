import pytest

from corelot.auction.node_filters import mismatch
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import PodConstraints
from tests.formats.kubernetes.made_up import (
    REQUIRED,
    container,
    controller,
    node,
    pod,
    read,
    refusal,
)

NODES = (
    node("ssd", labels={"disk": "ssd", "cores": "8"}),
    node("windows", labels={"kubernetes.io/os": "windows"}),
    node("tainted", taints=[{"key": "team", "value": "x", "effect": "NoExecute"}]),
    node("shy", taints=[{"key": "team", "effect": "PreferNoSchedule"}]),
    node("cordoned", unschedulable=True),
)
OPEN = {"ssd", "windows", "shy"}
ON_WEB = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "zone"}
HOST_PORT = [{"containerPort": 80, "hostPort": 80}]


def affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}


def term(key, operator, *values, on="matchExpressions"):
    return {on: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("spec", "nodes"),
    [
        ({}, OPEN),
        ({"nodeSelector": {"disk": "ssd"}}, {"ssd"}),
        ({"os": {"name": "windows"}}, {"windows"}),
        (affinity(term("disk", "NotIn", "ssd")), {"windows", "shy"}),
        (affinity(term("cores", "Gt", "4")), {"ssd"}),
        (
            affinity(term("disk", "Exists"), term("metadata.name", "In", "shy", on="matchFields")),
            {"ssd", "shy"},
        ),
        (affinity({}), set()),
        (affinity(term("disk", "DoesNotExist")) | {"nodeSelector": {"disk": "ssd"}}, set()),
        ({"tolerations": [{"key": "team", "value": "x", "effect": ""}]}, OPEN | {"tainted"}),
        ({"tolerations": [{"key": "team"}]}, OPEN),
        ({"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]}, OPEN | {"cordoned"}),
        ({"tolerations": [{"operator": "Exists"}]}, OPEN | {"tainted", "cordoned"}),
    ],
)
def test_which_nodes_match(spec, nodes):
    cluster = read(*NODES, pod(**spec))
    constraints = cluster.pending[0].workload.constraints
    assert {
        n.name for n in cluster.nodes if not mismatch(n.name, n.attributes, constraints)
    } == nodes


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        (
            {"volumes": [{"persistentVolumeClaim": {"claimName": "a"}}]},
            "volumes.persistentVolumeClaim, since there is no claim a",
        ),
        ({"volumes": [{"iscsi": {"lun": 0}}]}, "volumes.iscsi"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resourceClaims"),
        ({"schedulingGates": [{"name": "quota"}]}, "schedulingGates"),
        ({"tolerations": [{"key": "sla", "operator": "Gt", "value": "9"}]}, "tolerations.operator"),
        ({"workloadRef": {"name": "a"}}, "workloadRef"),
        ({"schedulingGroup": {"podGroupName": "a"}}, "schedulingGroup"),
    ],
)
def test_other_hard_constraints_are_named_for_pending_and_running_pods(spec, field):
    cluster = read(node(), pod("new", **spec), pod("old", nodeName="a", **spec))
    items = [*cluster.pending, cluster.running[0].item]
    assert [item.workload.constraints.unsupported for item in items] == [(field,), (field,)]


@pytest.mark.parametrize(
    "spec",
    [
        {"containers": [container(ports=[{"containerPort": 80, "hostPort": 0}])]},
        {"initContainers": [container(ports=HOST_PORT)]},
        {"hostNetwork": True},
        {"volumes": [{"emptyDir": {}, "ephemeral": None}], "schedulingGates": []},
        {"fieldOfTheFuture": 1},
    ],
)
def test_what_binds_nothing_is_skipped(spec):
    [item] = read(pod(**spec)).pending
    assert (item.workload.constraints, item.pod.pod_constraints) == (
        NodeConstraints(),
        PodConstraints(),
    )


def test_a_finished_pod_repels_nobody():
    rules = {"podAntiAffinity": {REQUIRED: [ON_WEB]}}
    done = pod(nodeName="a", affinity=rules, status={"phase": "Succeeded"})
    assert read(node(), done, controller("Deployment")).running == []


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        (affinity(term("a", "in", "b")), "choose from In, NotIn"),
        (affinity(term("a", "In")), "In needs values"),
        (affinity(term("spec.x", "In", "b", on="matchFields")), "metadata.name"),
        ({"tolerations": [{"value": "x"}]}, "operator: Exists"),
        ({"tolerations": [{"key": "x", "effect": "NoShedule"}]}, "did you mean 'NoSchedule'?"),
    ],
)
def test_bad_constraints(spec, remedy):
    assert remedy in refusal(pod(**spec))
