import json
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings, strategies as st

from corelot.auction.running_instances import account_running
from corelot.auction.whatif.plan import build_plan_input, make_plan
from corelot.model.errors import InputError
from corelot.model.settings import AuctionConfig
from tests.formats.kubernetes.made_up import (
    container,
    controller,
    node,
    owned_by,
    pending,
    pod,
    read,
    read_text,
    refusal,
)

DUMP = (Path(__file__).parent / "dump.yaml").read_text()
DUMP_JSON = json.dumps(yaml.safe_load(DUMP))
EXAMPLE = Path(__file__).parents[3] / "examples/kubernetes.yaml"


@pytest.mark.parametrize(
    "text", [DUMP, DUMP_JSON, f"{DUMP}---\n{DUMP}"], ids=["yaml", "json", "twice"]
)
def test_a_dump(text):
    cluster = read_text(text)
    assert [(each.name, each.attributes.zone) for each in cluster.nodes] == [("worker-1", "east")]
    assert [(each.item.name, str(each.cpus)) for each in cluster.running] == [
        ("shop/web-5d8f7c9b6-x2k4q", "1-2")
    ]
    assert [item.name for item in cluster.pending] == ["kube-system/proxy.worker-1", "shop/web.1"]
    assert (cluster.skipped, cluster.notes) == ({"Service": 1}, [])


def test_the_example_is_placed_as_it_says():
    cluster = read_text(EXAMPLE.read_text())
    result = make_plan(
        build_plan_input(cluster.nodes, cluster.running, cluster.pending, AuctionConfig())
    ).result
    assert (result.assignments["shop/db.0"].node, result.refusals) == ("big-2", {})


def test_items_of_a_typed_list_need_no_kind():
    item = {key: pod()[key] for key in ("metadata", "spec")}
    assert pending({"apiVersion": "v1", "kind": "PodList", "items": [item]}) == ["p"]


def test_an_empty_list():
    assert read_text("{apiVersion: v1, kind: List, items: null}").pending == []


def test_other_kinds_are_skipped_unless_they_make_pods():
    theirs = controller("Job") | {"apiVersion": "batch.volcano.sh/v1alpha1"}
    nameless = {"apiVersion": "v1", "kind": "Secret"}
    policy = {"apiVersion": "a.io/v1", "kind": "Policy", "spec": {"pattern": pod()}}
    cluster = read(theirs, nameless, nameless, policy)
    assert cluster.skipped == {"Policy": 1, "Secret": 2}
    [item] = cluster.pending
    assert item.name == "job.batch.volcano.sh:web"
    assert "the kind Job.batch.volcano.sh" in item.workload.constraints.unsupported[0]


def test_another_kind_counts_through_what_it_has_made():
    rollout = controller("Rollout") | {"apiVersion": "argoproj.io/v1alpha1"}
    made = controller("ReplicaSet", "web-1", meta=owned_by("Rollout", "web"))
    assert pending(rollout, made) == ["web-1.0"]


@pytest.mark.parametrize(("kind", "meant"), [("list", "write List"), ("Nodes", "mean Node")])
def test_a_misspelt_kind_is_refused(kind, meant):
    assert meant in refusal({"apiVersion": "v1", "kind": kind, "items": []})


def test_a_cron_job_is_one_run_unless_one_is_active_or_it_is_suspended():
    def cron(**spec):
        run = {"spec": controller("Job", parallelism=2)["spec"]}
        head = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "c"}}
        return head | {"spec": {"jobTemplate": run, **spec}}

    assert [(each.name, each.workload.type) for each in read(cron()).pending] == [
        ("c.0", "task"),
        ("c.1", "task"),
    ]
    assert pending(cron(), controller("Job", meta=owned_by("CronJob", "c"))) == ["web.0"]
    assert read(cron(suspend=True)).notes == ["left out, since they are suspended: c"]


def test_a_replication_controller_adopts_by_its_plain_selector():
    old = controller("ReplicationController", replicas=2, selector={"app": "web"})
    own, other = pod(labels={"app": "web"}), pod("q", labels={"app": "db"})
    assert pending(old | {"apiVersion": "v1"}, own, other) == ["web.1", "p", "q"]


def test_the_last_of_two_versions_counts():
    cluster = read(controller("Deployment"), pod(), controller("Deployment", replicas=2))
    assert [item.name for item in cluster.pending] == ["web.0", "web.1", "p"]
    assert cluster.notes[0].endswith("the last one counts: Deployment web")


def test_generated_names_are_numbered():
    nameless = pod(None, meta={"generateName": "p-"})
    assert pending(nameless, nameless) == ["p-1", "p-2"]


def test_only_unfinished_pods_hold_room():
    phases = ("Pending", "Running", "Succeeded", "Failed")
    cluster = read(node(), *(pod(each, nodeName="a", status={"phase": each}) for each in phases))
    assert {r.item.name: r.starting for r in cluster.running} == {"Pending": True, "Running": False}


def test_notes_do_not_grow_with_the_cluster():
    [note] = read(*(pod(f"p{n}", nodeName=f"n{n}") for n in range(50))).notes
    assert note.endswith("n0, n1, n2 and 47 more")


def test_equal_nodes_and_pods_share_their_values():
    def replica(name, owner):
        spec = {"containers": [container(1, image=name)], "volumes": [{"name": name}]}
        return pod(name, meta=owned_by("ReplicaSet", owner), nodeSelector={"a": "b"}, **spec)

    cluster = read(node("a"), node("b"), replica("p", "x"), replica("q", "x"), replica("r", "y"))
    (a, b), (p, q, r) = cluster.nodes, (item.workload for item in cluster.pending)
    assert a.topology is b.topology
    assert a.node_config is b.node_config
    assert p is q
    assert p.request is r.request
    assert p.constraints is r.constraints


def test_an_error_has_file_line_key_and_remedy():
    text = DUMP.replace("cpu: 14500m", "cpu: lots")
    line = text.split("lots")[0].count("\n") + 1
    with pytest.raises(InputError) as caught:
        read_text(text)
    assert str(caught.value) == (
        f"cluster.yaml:{line}: items[0].status.allocatable.cpu: "
        "'lots' is not a quantity; write one like 2, 0.5 or 500m"
    )


@pytest.mark.parametrize(
    ("broken", "remedy"),
    [
        (controller("Deployment") | {"apiVersion": "v1"}, "write apps/v1"),
        (pod() | {"kind": "pod"}, "write Pod"),
        ({"apiVersion": "v1"}, "'kind' is missing"),
        (pod(None), "'name' is missing"),
        (pod(containers=None), "'containers' is missing"),
        (controller("Deployment", replicas=10**9), "ask for fewer"),
    ],
)
def test_bad_objects(broken, remedy):
    assert remedy in refusal(broken)


def places(value, path=()):
    steps = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for step in steps:
        yield (*path, step)
        yield from places(value[step], (*path, step))


ODD_TEXT = st.sampled_from(["", "0", "-1", "3", "512m", "9Ei", "1e99", "{", "[]", "\0", "\ud800"])
ODD_VALUES = st.recursive(
    st.none() | st.booleans() | ODD_TEXT | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "cpu", "key"]) | ODD_TEXT, inner, max_size=2)
    ),
    max_leaves=3,
)
ITEMS = json.loads(DUMP_JSON)["items"]


@settings(max_examples=max(settings().max_examples, 250))
@given(
    st.lists(st.tuples(st.sampled_from(list(places(ITEMS))), ODD_VALUES), min_size=1, max_size=2)
)
def test_a_mutated_dump_is_read_or_refused(mutations):
    items = deepcopy(ITEMS)
    # Deepest first, so that every path still leads somewhere.
    for (*steps, last), odd in sorted(mutations, key=lambda each: -len(each[0])):
        parent = items
        for step in steps:
            parent = parent[step]
        parent[last] = odd
    with suppress(InputError):
        cluster = read(*items)
        node_infos, _ = account_running(cluster.nodes, cluster.running)
        assert sum(len(each.node_state.allocations) for each in node_infos) == len(cluster.running)
