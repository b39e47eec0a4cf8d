"""Power profiles in `plan` and `power`, for machines that are only described."""

import json
from itertools import permutations

import pytest
import yaml

from tests.support.needs import REPOSITORY, shared

NODES = REPOSITORY / "examples/power-nodes.yaml"
TWO_NODES = list(yaml.safe_load_all((REPOSITORY / "examples/power-two-nodes.yaml").read_text()))
SHAPE = "sockets=2 cores=16 threads=2"
CLOCKED = f"{SHAPE} mhz=1200-3600"


def theirs(kind, called, /, **spec):
    metadata = {"name": called, "namespace": "intel-power"}
    return {"apiVersion": "power.intel.com/v1", "kind": kind, "metadata": metadata, "spec": spec}


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


def pod(name, cpu, profile, amount=None, phase="Running", **spec):
    limits = {"cpu": cpu, "memory": "1Gi", f"power.intel.com/{profile}": amount or cpu}
    spec["containers"] = [{"name": "app", "resources": {"limits": limits}}]
    status = {"phase": phase}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": spec,
        "status": status,
    }


def kubernetes_node(name, **allocatable):
    status = {"allocatable": {"cpu": 64, "memory": "64Gi", **allocatable}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}


@pytest.fixture
def power_nodes(cli):
    def specs(*files):
        items = json.loads(cli("power", *files, "--objects", "--json").out)["items"]
        return {item["metadata"]["name"]: item["spec"] for item in items}

    return specs


def test_two_nodes_keep_their_own_shared_profiles_in_every_order(plan):
    for order in permutations(TWO_NODES):
        nodes = plan(NODES, *order)["nodes"]
        assert [node["power"] for node in nodes.values()] == [
            {"shared-node1": {"cpus": "2-63", "min_mhz": 1500, "max_mhz": 2500}},
            {"shared-node2": {"cpus": "5-63", "min_mhz": 1600, "max_mhz": 2600}},
        ]
        assert [node["pools"]["reserve"] for node in nodes.values()] == ["0,32", "0,32"]


@pytest.mark.parametrize("nodes", [NODES, listed(*map(kubernetes_node, ["node1", "node2"]))])
def test_a_node_that_no_workload_selects_is_unaffected(cli, nodes):
    node1, node2 = yaml.safe_load_all(cli("power", nodes, *TWO_NODES[:3], "--objects").out)
    assert node1["spec"]["sharedPool"] == "shared-node1 || 2500000 || 1500000 || 2-63"
    assert node1["spec"]["unaffectedCores"] == "0-1"
    assert node2["spec"] == {"nodeName": "node2", "unaffectedCores": "0-63"}


def test_the_strings_of_a_power_node(power_nodes):
    reserved = [{"cores": [0], "powerProfile": "performance"}, {"cores": [32]}]
    specs = power_nodes(
        {"nodes": [{"name": "n", "machine": CLOCKED}]},
        theirs("PowerConfig", "config", powerProfiles=["performance"]),
        theirs("PowerProfile", "thrifty", name="thrifty", epp="power"),
        theirs("PowerProfile", "plain", name="plain", min=1300, max=1400),
        theirs("PowerWorkload", "w", allCores=True, powerProfile="plain", reservedCPUs=reserved),
        pod("db", 2, "performance"),
    )
    assert specs["n"].pop("powerContainers")[0]["exclusiveCpus"] == [1, 33]
    assert specs["n"] == {
        "nodeName": "n",
        "powerProfiles": [
            "performance: 3600000 || 3400000 || performance",
            "plain: 1400000 || 1300000 || ",
            "thrifty: 3600000 || 3400000 || power",
        ],
        "powerWorkloads": ["performance: performance || 1,33"],
        "sharedPool": "plain || 1400000 || 1300000 || 2-31,34-63",
        "reservedPools": ["3600000 || 3400000 || 0"],
        "unaffectedCores": "32",
    }


def test_pods_get_their_share_of_the_nodes_that_the_config_selects(plan):
    nodes = [{"name": n, "machine": CLOCKED, "labels": {"power": n}} for n in ("no", "yes")]
    selector = {"power": "yes"}
    config = theirs("PowerConfig", "c", powerNodeSelector=selector, powerProfiles=["performance"])
    pods = pod("a", 25, "performance"), pod("b", 1, "performance"), pod("c", 1, "balance-power")
    document = plan({"nodes": nodes}, config, listed(*pods), status=1)
    assert {name: entry["node"] for name, entry in document["placed"].items()} == {"a": "yes"}
    assert (
        document["nodes"]["yes"]["power"]["performance"]["cpus"] == document["placed"]["a"]["cpus"]
    )


def test_a_completed_pod_and_one_that_asks_amiss_have_the_shared_profile(cli):
    done = pod("done", 2, "performance", phase="Succeeded", nodeName="node1")
    printed = cli("plan", NODES, *TWO_NODES, done, pod("odd", 4, "performance", 2), "--json")
    document = json.loads(printed.out)
    assert [list(node["power"]) for node in document["nodes"].values()] == [
        ["shared-node1"],
        ["shared-node2"],
    ]
    assert document["nodes"]["node1"]["power"]["shared-node1"]["cpus"] == "2-63"
    assert "no power profile" in printed.err
    assert "odd" in document["placed"]


def test_a_kubernetes_node_is_believed_about_the_profiles_that_it_advertises(plan):
    node = kubernetes_node("n", **{"power.intel.com/custom": 4})
    document = plan(listed(node, pod("a", 4, "custom"), pod("b", 1, "performance")), status=1)
    assert document["nodes"]["n"]["power"] == {
        "custom": {"cpus": "1-4", "min_mhz": None, "max_mhz": None}
    }
    assert document["unplaced"]["b"]["reason"] == "power"


@pytest.mark.parametrize("strategy", ["spread", "pack"])
def test_the_auction_sends_work_only_where_its_profile_can_be_had(plan, strategy):
    machines = {"bare": SHAPE, "slow": f"{SHAPE} mhz=800-2000", "fast": CLOCKED}
    document = plan(
        {
            "nodes": [{"name": n, "count": 2, "machine": m} for n, m in machines.items()],
            "power_profiles": [{"name": "hot", "min": "3GHz"}, {"name": "never", "min": "5GHz"}],
            "workloads": [
                {"name": "db", "qos": "dedicated", "cpu": 20, "power": "hot", "replicas": 6},
                {"name": "no", "qos": "dedicated", "cpu": 1, "power": "never"},
            ],
            "auction": {"strategy": strategy},
        },
        status=1,
    )
    assert sorted(e["node"] for e in document["placed"].values()) == ["fast-0"] * 3 + ["fast-1"] * 3
    assert document["unplaced"]["no.0"]["reason"] == "power"
    assert "6 without its power profile" in document["unplaced"]["no.0"]["message"]


def test_an_optional_profile_is_had_for_as_long_as_there_is_room(plan):
    document = plan(
        {
            "nodes": [{"name": "bare", "machine": SHAPE}, {"name": "fast", "machine": CLOCKED}],
            "power_profiles": [{"name": "hot", "min": "3GHz", "optional": True}],
            "workloads": [
                {"name": "db", "qos": "dedicated", "cpu": 20, "power": "hot", "replicas": 4}
            ],
        }
    )
    assert [document["placed"][f"db.{n}"]["node"] for n in range(4)] == ["fast"] * 3 + ["bare"]
    assert "db.3: it runs without" in document["nodes"]["bare"]["power_warnings"][0]


def test_what_is_left_out_is_said(cli):
    neighbour_cpus = theirs("PowerProfile", "x", name="x") | {
        "metadata": {"name": "x", "namespace": "y"}
    }
    broken = theirs("PowerProfile", "b", name="b", min=3000, max=2000)
    broken["metadata"]["uid"] = "1"
    rival = theirs("PowerWorkload", "z", allCores=True, powerProfile="missing")
    said = cli("plan", NODES, *TWO_NODES[::2], neighbour_cpus, broken, rival).err
    for expected in (
        "only in the namespace intel-power: PowerProfile x",
        "broken power objects are left out",
        "node1: conflict: PowerWorkload/shared-node1-workload and PowerWorkload/z",
        "node2: PowerWorkload/z: it waits for the profile missing",
    ):
        assert expected in said


def test_what_has_no_effect_is_said(cli):
    said = cli(
        "plan",
        NODES,
        *TWO_NODES,
        theirs("PowerConfig", "c", powerNodeSelector={"kubernetes.io/hostname": "node2"}),
        theirs("Uncore", "node3", sysMax=2_000_000),
        theirs("CStates", "node2", exclusivePoolCStates={"fsat": {"C6": False}}),
        {"power_profiles": [{"name": "hot", "min": "5GHz"}, {"name": "fine", "min": "2GHz"}]},
    ).err
    assert [line.removeprefix("corelot: ") for line in said.splitlines()] == [
        "no PowerConfig selects node1, yet objects that select it count there",
        "power objects that select none of the nodes: Uncore/node3",
        "the profile hot cannot be had on any node: "
        "its min of 5000 MHz is outside the hardware's 1200-3600 MHz",
        "node2: CStates/node2: it waits for the profile fsat, which is not defined",
    ]


def bound(**profile):
    node = {"name": "n", "machine": CLOCKED, "power": {"share": "p"}}
    return {"power_profiles": [{"name": "p", **profile}], "nodes": [node]}


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        (bound(min="3GHz", max="2GHz"), "power_profiles[0].max: 2000 MHz is below the minimum"),
        (bound(min="3GHz", max="10%"), "its min comes to 3000 MHz, above its max of 1440 MHz"),
        (bound(max=2400000), "if that is kHz, write it as 2400 MHz"),
        (
            bound(max="4GHz"),
            "nodes[0].power.share: on n, the profile p cannot be had: its max of 4000",
        ),
        (bound(max="101%"), "write 0% to 100%"),
        (bound(governor="ondemnd"), "did you mean 'ondemand'?"),
        (bound(governor="performance", epp="power"), "forbids the preference power"),
        (bound(max_idle_latency=10), "write one like 10us"),
        (bound(name="q"), "nodes[0].power.share: on n, no profile is called 'p'"),
        (
            {"workloads": [{"name": "a", "power": "performance"}]},
            "power: this needs exclusive CPUs",
        ),
        (
            {"workloads": [{"name": "a", "qos": "dedicated", "cpu": 1, "power": "perfomance"}]},
            "workloads[0].power: no profile is called 'perfomance'; did you mean",
        ),
        (
            theirs("PowerProfile", "p", name="p", max=2500000),
            "spec.max: no clock runs at 2500000 MHz",
        ),
        (theirs("PowerProfile", "p", name="p", maxx=2500), "did you mean 'max'?"),
        (theirs("Uncore", "node1", sysMax=2400), "if that is MHz, write it as 2400000 kHz"),
        (theirs("Uncore", "node1", dieSelector=[{"package": 2}]), "the machine has no package 2"),
        (theirs("PowerWorkload", "w", powerProfile="performance"), "it is for no CPUs"),
        (listed(*(theirs("PowerProfile", n, name="p") for n in "ab")), "'p' is also given at"),
    ],
)
def test_impossible_settings_are_refused_with_their_place(cli, document, complaint):
    printed = cli("plan", NODES, document, status=2)
    assert printed.err.startswith("corelot: 2.json:")
    assert complaint in printed.err


@pytest.mark.parametrize(
    ("machine", "ranges"),
    [
        ("xeon-4s", [(2150, 2350)]),
        ("xeon-4s-3nodes", [(1330, 1463)]),
        ("xeon-2s-snc-memnodes", [(2300, 2500)]),
        ("epyc-7451", [(1200, 1200)]),
        ("opteron-sparse", [(1050, 1100)]),
        ("intel-hybrid", [(2400, 2600), (1750, 1950)]),
        ("arm-gb10", [(1373, 1573), (2439, 2639)]),
        ("itanium-17nodes", [(1406, 1502)]),
    ],
)
def test_plans_for_real_machines(plan, machine, ranges):
    node = {"name": "n", "machine": str(shared(f"machines/{machine}.tar.gz")), "reserved_cpus": ""}
    found = plan({"nodes": [{**node, "power": {"share": "balance-power"}}]})["nodes"]["n"]
    entry = found["power"]["balance-power"]
    assert entry["cpus"] == found["pools"]["share"]
    assert [(each["min_mhz"], each["max_mhz"]) for each in entry.get("ranges", [entry])] == ranges
