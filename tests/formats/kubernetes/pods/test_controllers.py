import pytest

from corelot.auction.node_filters import mismatch
from corelot.formats.topology.load import read_machine
from corelot.model.node import Node
from corelot.model.workload import WorkloadType
from tests.formats.kubernetes.made_up import (
    REQUIRED,
    controller,
    node,
    owned_by,
    pending,
    pod,
    read,
    refusal,
)

TERMINATING = {"deletionTimestamp": "2025-03-01T08:00:00Z"}
WEB = {"app": "web"}
HASHED = {"app": "web", "pod-template-hash": "abc"}
DEPLOYMENT = controller("Deployment", replicas=3)
REPLICA_SET = controller("ReplicaSet", "web-abc", replicas=3, meta=owned_by("Deployment", "web"))
OF_REPLICA_SET = owned_by("ReplicaSet", "web-abc")


@pytest.mark.parametrize(
    ("controllers", "meta", "labels"),
    [
        ([DEPLOYMENT, REPLICA_SET], OF_REPLICA_SET, HASHED),
        ([DEPLOYMENT], OF_REPLICA_SET, HASHED),
        ([controller("Deployment", "web-2", replicas=0), DEPLOYMENT], OF_REPLICA_SET, WEB),
        ([DEPLOYMENT], {}, HASHED),
        (
            [DEPLOYMENT, controller("ReplicaSet", "web-abc", replicas=3, meta={"labels": WEB})],
            OF_REPLICA_SET,
            WEB,
        ),
        ([controller("ReplicaSet", replicas=3)], {}, WEB),
    ],
)
def test_a_running_pod_counts_as_a_replica(controllers, meta, labels):
    cluster = read(node(), pod(nodeName="a", meta=meta, labels=labels), *controllers)
    assert [(item.name, item.index) for item in cluster.pending] == [("web.1", 1), ("web.2", 2)]
    assert {i.workload.name for i in [*cluster.pending, cluster.running[0].item]} == {"web"}


@pytest.mark.parametrize(
    "other",
    [
        pod(labels=WEB),
        pod(labels=HASHED, meta=owned_by("ReplicaSet", "canary-abc")),
        pod(labels=HASHED, meta=OF_REPLICA_SET | {"namespace": "shop"}),
        pod(labels=HASHED, meta=OF_REPLICA_SET, status={"phase": "Failed"}),
    ],
)
def test_what_is_no_replica(other):
    assert pending(DEPLOYMENT, other)[:3] == ["web.0", "web.1", "web.2"]


def test_a_replica_set_counts_for_itself_when_its_deployment_is_missing():
    cluster = read(REPLICA_SET, pod(meta=OF_REPLICA_SET))
    assert [item.name for item in cluster.pending] == ["web-abc.1", "web-abc.2", "p"]
    assert {item.workload.name for item in cluster.pending} == {"web"}


def test_a_terminating_pod_holds_its_room_and_is_replaced():
    leaving = pod(nodeName="a", labels=HASHED, meta=OF_REPLICA_SET | TERMINATING)
    cluster = read(node(), DEPLOYMENT, leaving, pod("unbound", meta=TERMINATING))
    assert [(each.item.name, each.movable) for each in cluster.running] == [("p", False)]
    assert len(cluster.pending) == 3


def test_a_pod_on_an_unknown_node_is_still_a_replica():
    cluster = read(DEPLOYMENT, pod(nodeName="gone", labels=HASHED, meta=OF_REPLICA_SET))
    assert (cluster.running, len(cluster.pending)) == ([], 2)
    assert cluster.notes[0].endswith(": gone")


def test_a_controller_that_is_being_deleted_makes_no_pods():
    assert pending(node(), *(controller(k, meta=TERMINATING) for k in ("Job", "DaemonSet"))) == []


def test_a_stateful_set_fills_the_gaps_in_its_ordinals():
    database = controller("StatefulSet", "db", replicas=3, ordinals={"start": 1})
    second = pod("db-2", nodeName="a", meta=owned_by("StatefulSet", "db") | TERMINATING)
    cluster = read(node(), database, second)
    assert [item.name for item in cluster.pending] == ["db.1", "db.3"]
    assert cluster.running[0].movable


@pytest.mark.parametrize(
    ("spec", "phases", "missing"),
    [
        ({}, [], 1),
        ({"parallelism": 4}, ["Running", "Failed"], 3),
        ({"parallelism": 4}, ["Succeeded"], 0),
        ({"parallelism": 4, "completions": 2}, [], 2),
        ({"parallelism": 4, "completions": 9, "status": {"succeeded": 6}}, ["Running"], 2),
        ({"parallelism": 4, "completions": 4, "status": {"succeeded": 1}}, ["Succeeded"], 3),
        ({"suspend": True}, [], 0),
        ({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}, [], 0),
        ({"status": {"conditions": [{"type": "Failed", "status": "False"}]}}, [], 1),
    ],
)
def test_jobs(spec, phases, missing):
    pods = [
        pod(f"p{n}", nodeName="a", meta=owned_by("Job", "web"), status={"phase": phase})
        for n, phase in enumerate(phases)
    ]
    cluster = read(node(), controller("Job", **spec), *pods)
    items = [*cluster.pending, *(each.item for each in cluster.running)]
    assert len(cluster.pending) == missing
    assert all(item.workload.type is WorkloadType.TASK for item in items)


def test_a_daemon_set_covers_each_matching_node_once():
    owner = owned_by("DaemonSet", "web")
    on_waiting = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["waits"]}]}
    ours = Node(name="ours", topology=read_machine("cores=2"))
    cluster = read(
        *(node(name) for name in ("served", "waits", "bare")),
        node("cordoned", unschedulable=True),
        node("tainted", taints=[{"key": "gpu", "effect": "NoSchedule"}]),
        controller("DaemonSet"),
        pod("runs", nodeName="served", meta=owner),
        pod(meta=owner, affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [on_waiting]}}}),
        other_nodes=[ours],
    )
    nodes = [*cluster.nodes, ours]
    assert {
        item.name: [
            n.name for n in nodes if not mismatch(n.name, n.attributes, item.workload.constraints)
        ]
        for item in cluster.pending
    } == {"web.bare": ["bare"], "web.cordoned": ["cordoned"], "web.ours": ["ours"], "p": ["waits"]}
    assert not cluster.running[0].movable


@pytest.mark.parametrize(("host_network", "expected"), [(True, ["web.a"]), (False, [])])
def test_only_daemons_on_the_host_network_do_without_a_network(host_network, expected):
    taint = {"key": "node.kubernetes.io/network-unavailable", "effect": "NoSchedule"}
    daemons = controller("DaemonSet", pod_spec={"hostNetwork": host_network})
    assert pending(node(taints=[taint]), daemons) == expected


def test_a_daemon_set_with_an_unsupported_constraint_still_lacks_its_pods():
    [item] = read(node(), controller("DaemonSet", pod_spec={"resourceClaims": [{}]})).pending
    assert item.workload.constraints.unsupported == ("resourceClaims",)


@pytest.mark.parametrize(
    "meta", [{"annotations": {"kubernetes.io/config.mirror": "1"}}, owned_by("Node", "a")]
)
def test_a_static_pod_stays_with_its_node(meta):
    [static] = read(node(), pod(nodeName="a", meta=meta)).running
    assert (static.item.workload.name, static.movable) == ("p", False)


def test_a_template_may_name_its_node():
    nodes = node("a"), node("b", unschedulable=True)
    cluster = read(*nodes, controller("Deployment", pod_spec={"nodeName": "b"}))
    constraints = cluster.pending[0].workload.constraints
    assert [n.name for n in cluster.nodes if not mismatch(n.name, n.attributes, constraints)] == [
        "b"
    ]


def test_priority_classes_are_learnt_from_pods():
    classes = ("gold", "system-cluster-critical", "unknown")
    cluster = read(
        *(controller("Job", name, pod_spec={"priorityClassName": name}) for name in classes),
        pod(priorityClassName="gold", priority=9),
    )
    assert [item.workload.priority for item in cluster.pending] == [9, 2_000_000_000, 0, 9]
    assert cluster.notes[0].endswith("counts as 0: unknown")


@pytest.mark.parametrize(
    ("subject", "warning"),
    [
        (controller("Job", meta={"annotations": {"corelot/qos": "reclaimed"}}), "to its template"),
        (controller("Job", pod_spec={"runtimeClassName": "kata"}), "RuntimeClass"),
        (controller("DaemonSet"), "match no node"),
    ],
)
def test_what_may_surprise_is_noted(subject, warning):
    [note] = read(subject).notes
    assert warning in note


def test_two_instances_with_one_name_are_refused():
    message = refusal(DEPLOYMENT, controller("StatefulSet"))
    assert "Deployment web at cluster.yaml:1 also has an instance named 'web.0'" in message
