import io
import os
import sys

import pytest

from tests.support.needs import REPOSITORY, need

SERVER = {"name": "a", "machine": "sockets=2 numa=2 cores=16 threads=2", "memory": "256Gi"}
DB = {"name": "db", "qos": "dedicated", "cpu": 8, "memory": "32Gi", "numa": "bind"}
CLUSTER = [REPOSITORY / "examples/cluster" / name for name in ("nodes.yaml", "workloads.yaml")]


def test_the_document_has_the_keys_of_the_contract(plan):
    found = plan(
        {"nodes": [SERVER]}, {"workloads": [DB, {**DB, "name": "big", "cpu": 60}]}, status=1
    )
    wanted = {"node": "a", "cpus": "1-4,33-36", "numa": "0", "pool": "dedicated"}
    assert wanted.items() <= found["placed"]["db.0"].items()
    assert found["unplaced"]["big.0"]["reason"] == "cpu"
    assert found["nodes"]["a"]["pools"] == {
        "reserve": "0,32",
        "share": "5-31,37-63",
        "reclaim": "5-31,37-63",
    }
    assert found["stats"]["auction_seconds"] > 0


def test_one_node_is_drawn_with_a_sign_for_each_owner(cli):
    node = {"name": "a", "machine": "cores=4 threads=2"}
    workloads = [
        {"name": "db", "qos": "dedicated", "cpu": 2},
        {"name": "web", "cpu": 1, "pool": "web"},
    ]
    lines = cli("plan", {"nodes": [node], "workloads": workloads}).out.splitlines()
    assert [line.strip("│ ") for line in lines[2:4]] == ["0# 1A 2a 3.", "4# 5A 6. 7."]
    assert lines[-2].split() == ["A", "db.0", "dedicated", "1,5", "0"]


def test_without_nodes_it_plans_for_this_machine_and_leaves_no_trace(plan, monkeypatch, tmp_path):
    need(sys.platform == "linux", "needs Linux")
    text = b"agent: {reserved_cpus: ''}\nworkloads: [{name: db, qos: dedicated, cpu: 1}]"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    placed = plan("-")["placed"]["db.0"]
    assert placed["node"] == os.uname().nodename
    assert os.path.exists(f"/sys/devices/system/cpu/cpu{placed['cpus']}")
    assert not list(tmp_path.iterdir())


def test_running_instances_keep_their_pins_and_are_not_auctioned_again(plan):
    running = [{"instance": "db.0", "cpus": "20-23,52-55"}, {"instance": "legacy", "cpus": "1"}]
    found = plan({"nodes": [{**SERVER, "running": running}], "workloads": [{**DB, "replicas": 2}]})
    assert {name: (each["cpus"], each["numa"]) for name, each in found["placed"].items()} == {
        "db.0": ("20-23,52-55", "1"),
        "legacy": ("1", "0-1"),
        "db.1": ("16-19,48-51", "1"),
    }


def test_entries_of_one_name_may_differ_by_index(plan):
    entries = [{**DB, "replicas": [0, 2]}, {**DB, "replicas": [1], "cpu": 2}]
    running = [{"instance": "db.1"}, {"instance": "db.7"}]
    placed = plan({"nodes": [{**SERVER, "running": running}], "workloads": entries})["placed"]
    assert (placed["db.1"]["cpus"], placed["db.0"]["cpus"]) == ("1,33", "2-5,34-37")
    assert placed["db.7"]["pool"] == "share"


def test_an_overcommitted_node_is_reported_and_gets_no_more(cli, plan):
    files = {
        "nodes": [{**SERVER, "running": [{"instance": "old.0", "memory": "300Gi"}]}],
        "workloads": [DB],
    }
    assert "would not admit them: old.0" in cli("plan", files, status=1).err
    assert plan(files, status=1)["unplaced"]["db.0"]["reason"] == "memory"


def test_a_drain_respects_the_real_pins_of_the_nodes_that_stay(plan):
    def nodes(pins):
        return [
            {**SERVER, "zone": "old", "running": [{"instance": "db.0"}]},
            {**SERVER, "name": "b", "running": [{"instance": "x.0", "cpus": pins}]},
        ]

    moved = plan({"nodes": nodes("1-15,33-47,16-24,48-56"), "workloads": [DB]}, "--drain", "old")
    assert (moved["placed"]["db.0"]["cpus"], moved["placed"]["db.0"]["moved_from"]) == (
        "25-28,57-60",
        "a",
    )
    assert (list(moved["nodes"]), moved["drain"]["nodes"]) == (["b"], ["a"])
    stuck = plan(
        {"nodes": nodes("1-12,33-44,16-28,48-60"), "workloads": [DB]}, "--drain", "a", status=1
    )
    assert stuck["unplaced"]["db.0"]["message"].endswith(
        "node 0 has 6 and 128Gi, node 1 has 6 and 128Gi"
    )


def controller(kind, name, cpu, **spec):
    containers = [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]
    template = {"spec": {"containers": containers, **spec.pop("pod", {})}}
    spec["template"] = template
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def test_daemons_end_with_a_drained_node_and_other_work_tied_to_it_has_no_place(plan):
    daemons, tied = (
        controller("DaemonSet", "d", 1),
        controller("Deployment", "t", 1, pod={"nodeName": "a-0"}),
    )
    found = plan({"nodes": [{**SERVER, "count": 2}]}, daemons, tied, "--drain", "a-0", status=1)
    assert {name: each["node"] for name, each in found["placed"].items()} == {"d.a-1": "a-1"}
    assert list(found["unplaced"]) == ["t.0"]


@pytest.mark.parametrize(
    ("strategy", "replicas", "placed", "used"), [("spread", 12, 9, 3), ("pack", 3, 3, 1)]
)
def test_daemons_get_their_room_first_and_keep_no_node_in_use(
    plan, strategy, replicas, placed, used
):
    files = {
        "nodes": [{"name": "a", "count": 3, "machine": "cores=4"}],
        "auction": {"strategy": strategy},
    }
    web = controller("Deployment", "web", 1, replicas=replicas)
    found = plan(files, web, controller("DaemonSet", "d", "500m"), status=None)
    assert (len(found["placed"]), found["stats"]["nodes_used"]) == (3 + placed, used)


def test_an_instance_on_fewer_pins_than_it_requests_moves_at_its_request(plan):
    nodes = [{**SERVER, "running": [{"instance": "db.0", "cpus": "2-5"}]}, {**SERVER, "name": "b"}]
    assert plan({"nodes": nodes, "workloads": [DB]})["placed"]["db.0"]["cpus"] == "2-5"
    assert (
        plan({"nodes": nodes, "workloads": [DB]}, "--drain", "a")["placed"]["db.0"]["cpus"]
        == "1-4,33-36"
    )


def test_running_work_without_pins_is_seated_largest_first(cli):
    running = [
        {"instance": f"w.{n}", "qos": "dedicated", "numa": "bind", "cpu": cpu}
        for n, cpu in enumerate([4, 4, 6, 6])
    ]
    node = {"name": "a", "machine": "sockets=2 cores=10", "reserved_cpus": "", "running": running}
    assert cli("plan", {"nodes": [node]}).err == ""


def test_a_count_of_zero_is_no_node_and_not_this_machine(plan):
    found = plan({"nodes": [{**SERVER, "count": 0}], "workloads": [DB]}, status=1)
    assert found["unplaced"]["db.0"]["reason"] == "no_nodes"


def test_explain_gives_the_ranking_or_the_nearest_miss(cli, plan):
    placed = plan(*CLUSTER, "--explain", "cache.1")["explain"]
    assert [each["node"] for each in placed["candidates"][:2]] == ["b-0", "b-1"]
    assert placed["refusing_nodes"] == {"memory": 1, "taints": 1}
    unplaced = plan(*CLUSTER, "--drain", "c", "--explain", "db.1", status=1)["explain"]
    assert (unplaced["nearest_miss"], unplaced["refusing_nodes"]) == (
        "old",
        {"selector": 5, "cpu": 1},
    )
    assert "runs on old already" in cli("plan", *CLUSTER, "--explain", "db.0").out
    assert "cache.0 went to a-0" in cli("plan", *CLUSTER, "--explain", "cache").out


def test_stranded_capacity_is_cpu_whose_memory_is_gone(plan):
    fat = {"name": "fat", "cpu": 2, "memory": "256Gi"}
    nodes = plan({"nodes": [{**SERVER, "count": 2}], "workloads": [fat]})["nodes"]
    assert [node["cpu"] for node in nodes.values()] == [
        {"used": 2, "total": 62, "stranded": 60},
        {"used": 0, "total": 62, "stranded": 0},
    ]


def test_the_summary_of_5000_nodes_fits_a_screen_and_shows_progress(cli):
    workloads = [{"name": f"w{n}", "replicas": 60, "cpu": 1 + n} for n in range(100)]
    nodes = [{**SERVER, "name": zone, "zone": zone, "count": 2500} for zone in "ab"]
    printed = cli("plan", {"nodes": nodes, "workloads": workloads}, status=1)
    assert printed.out.startswith("placed 3,720 of 6,000 instances")
    assert len(printed.out.splitlines()) < 40
    assert "placing 6,000 instances on 5,000 nodes" in printed.err


def test_names_and_labels_stay_text_in_the_terminal(cli):
    nodes = [{**SERVER, "count": 2, "zone": "[red]:smile:"}]
    picky = {"name": "w", "selector": {"k": "\x1b[2J"}}
    printed = cli("plan", {"nodes": nodes, "workloads": [picky]}, status=1).out
    assert "[red]:smile:" in printed
    assert r"k=\x1b[2J" in printed


@pytest.mark.parametrize("example", ["web-and-batch.yaml", "kubernetes.yaml"])
def test_the_examples_fit_a_server(plan, example):
    assert plan({"nodes": [SERVER]}, REPOSITORY / "examples" / example)["placed"]


def test_an_empty_file_is_pointed_out(cli, tmp_path):
    (tmp_path / "dump.yaml").touch()
    assert cli("plan", {"nodes": [SERVER]}, "dump.yaml").err == "corelot: dump.yaml is empty\n"


def test_a_folder_is_taken_as_its_manifests(cli, plan, tmp_path):
    for path, text in {
        "app/nodes.yml": "nodes: [{name: a, machine: cores=8}]",
        "app/web/web.json": '{"workloads": [{"name": "web"}]}',
        "app/README.md": "# Not a manifest",
        "app/.github/ci.yaml": "on: push",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert plan("app")["placed"]["web.0"]["node"] == "a"
    (tmp_path / "empty").mkdir()
    assert "no file in it ends in .yaml" in cli("plan", "empty", status=2).err


def test_a_running_pin_on_reserved_cpus_counts_with_a_warning(plan):
    running = [{"instance": "x.0", "cpus": "0-1"}]
    found = plan(
        {
            "nodes": [{"name": "a", "machine": "cores=3", "reserved_cpus": 0, "running": running}],
            "workloads": [{"name": "db", "qos": "dedicated", "cpu": 1}],
        }
    )["placed"]
    assert (found["x.0"]["message"], found["db.0"]["cpus"]) == (
        "runs here, but CPU 0 is reserved",
        "2",
    )


@pytest.mark.parametrize("kept", [{"reserved_memory": "16Gi"}, {"hugepages": {"1Gi": "16Gi"}}])
def test_what_a_small_numa_node_cannot_set_aside_comes_from_the_others(plan, tmp_path, kept):
    text = "node 0 cpus: 0\nnode 0 size: 61440 MB\nnode 1 cpus: 1\nnode 1 size: 4096 MB\n"
    (tmp_path / "numactl.txt").write_text(text)
    found = plan({"nodes": [{"name": "a", "machine": "numactl.txt", **kept}]})
    assert found["nodes"]["a"]["memory"]["total"] == 48 << 30
