"""Rates, drains and where VMs could move."""

from hypothesis import given, settings, strategies as st
from msgspec.structs import replace

from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import fit
from corelot.auction.types import RunningInstance, items_of
from corelot.auction.whatif.plan import build_plan_input, make_plan
from corelot.formats.config.workloads import read_workload
from corelot.formats.report.plan import plan_document
from corelot.model.refusal import Refusal
from corelot.model.settings import AuctionConfig, StrategyName
from corelot.model.tsc import Tsc
from tests.support.clusters import node

GHZ_2_0, GHZ_2_4 = 2_000_000_000, 2_400_000_000


def host(name, hz=None, *, scalable=False, **keys):
    tsc = {"tsc": {"hz": hz, "scalable": scalable}} if hz else {}
    return {"name": name, "machine": "cores=8", **tsc, **keys}


def vm(name="vm", **keys):
    return {"name": name, "type": "vm", "invtsc": True, "cpu": 1, **keys}


def files(nodes, *workloads, **sections):
    return {"nodes": nodes, "workloads": workloads, **sections}


def test_a_node_that_it_may_not_use_does_not_set_the_rate(plan):
    slow = host("slow", GHZ_2_0, count=3, taints=["unschedulable"])
    entry = plan(files([slow, host("worker", GHZ_2_4, count=2)], vm()))["placed"]["vm.0"]
    assert (entry["tsc_hz"], entry["migration_targets"]) == (GHZ_2_4, 1)


def test_nor_does_one_that_is_too_small_or_is_drained(plan):
    nodes = [
        host("small", GHZ_2_0, count=2, memory="1Gi"),
        host("old", GHZ_2_0),
        host("b", GHZ_2_4),
    ]
    found = plan(files(nodes, vm(memory="2Gi")), "--drain", "old")
    assert found["placed"]["vm.0"]["tsc_hz"] == GHZ_2_4


def test_scalable_nodes_count_for_a_lower_rate_and_rates_are_cut_to_khz(plan):
    nodes = [host("a", GHZ_2_4, scalable=True, count=2), host("b", GHZ_2_0 + 1999), host("c")]
    found = plan(files(nodes, vm()))
    assert found["placed"]["vm.0"]["tsc_hz"] == GHZ_2_0 + 1000
    assert [found["nodes"][name]["tsc_rates"] for name in ("a-0", "b", "c")] == [
        [GHZ_2_0 + 1000, GHZ_2_4],
        [GHZ_2_0 + 1000, GHZ_2_0 + 1999],
        [],
    ]


def test_a_configured_rate_wins(plan):
    nodes = [host("a", GHZ_2_4, count=3), host("b", GHZ_2_0), host("c", "2.2GHz")]
    vms = vm(), vm("own", tsc_hz="2.2GHz"), vm("free", invtsc=False)
    placed = plan(files(nodes, *vms, auction={"tsc_hz": GHZ_2_0}))["placed"]
    assert [(e["node"], e.get("tsc_hz")) for e in map(placed.get, ("vm.0", "own.0"))] == [
        ("b", GHZ_2_0),
        ("c", 2_200_000_000),
    ]
    assert ("tsc_hz" in placed["free.0"], placed["free.0"]["migration_targets"]) == (False, 4)


def test_with_no_known_rate_invtsc_waits_and_reenlightenment_starts_but_cannot_migrate(plan, cli):
    document = files([host("a", count=2)], vm(), vm("win", invtsc=False, reenlightenment=True))
    found = plan(document, status=1)
    assert found["unplaced"]["vm.0"]["reason"] == "tsc"
    assert found["placed"]["win.0"]["migratable"] is False
    assert "could take win.0: it needs a fixed TSC rate" in cli("plan", document, status=1).err


def test_a_refusal_has_the_rates(plan):
    found = plan(files([host("a", GHZ_2_4)], vm(tsc_hz=GHZ_2_0)), status=1)["unplaced"]["vm.0"]
    assert found["message"] == (
        "needs a TSC rate of 2000 MHz; the machine runs at 2400 MHz, not scalable, "
        "and gives 2399.4 MHz to 2400.6 MHz"
    )


def test_a_drain_compares_with_the_stored_rate_and_not_with_the_host(plan):
    running = [{"instance": "vm.0", "tsc_hz": GHZ_2_4}]
    nodes = [host("mid", GHZ_2_4 + 500_000, running=running), host("far", GHZ_2_4 + 1_000_000)]
    found = plan(files(nodes, vm()), "--drain", "mid", status=1)
    assert found["unplaced"]["vm.0"]["reason"] == "tsc"
    moved = plan(files([*nodes, host("near", GHZ_2_4 - 1000)], vm()), "--drain", "mid")
    assert [moved["placed"]["vm.0"][key] for key in ("node", "tsc_hz")] == ["near", GHZ_2_4]


def test_a_drain_leaves_a_vm_that_is_not_migratable(plan):
    nodes = [host("a", running=[{"instance": "vm.0", "migratable": False}]), host("b")]
    found = plan(files(nodes), "--drain", "a", status=1)
    assert found["unplaced"]["vm.0"]["reason"] == "not_migratable"


def test_a_running_vm_with_no_rate_has_its_hosts(cli):
    nodes = [host("a", GHZ_2_0, running=[{"instance": "vm.0"}]), host("b", GHZ_2_4, count=2)]
    printed = cli("plan", files(nodes, vm()))
    assert "taken to have their host's rate" in printed.err
    assert "no other node that it may use can give 2000 MHz" in printed.err


def test_compatible_nodes_without_room_are_no_targets(plan):
    found = plan(files([host("a", GHZ_2_4, count=2)], vm(replicas=2, cpu=5)))["placed"]["vm.0"]
    assert (found["compatible_nodes"], found["migration_targets"]) == (1, 0)
    assert "no room on the 1 other node" in found["stranded"]


def test_a_pinned_vm_leaves_a_shared_cpu_for_its_other_threads(plan):
    def planned(cpus, status):
        nodes = [host("a", GHZ_2_4, reserved_cpus="")]
        return plan(
            files(
                nodes,
                vm(qos="dedicated", cpu=cpus),
                {"name": "db", "qos": "dedicated", "cpu": 1, "priority": -1},
            ),
            status=status,
        )

    assert "a shared one for QEMU's other" in planned(8, 1)["unplaced"]["vm.0"]["message"]
    assert list(planned(7, 1)["unplaced"]) == ["db.0"]
    assert planned(6, 0)["nodes"]["a"]["pools"]["share"]


def test_on_hosts_within_200_ppm_every_vm_can_move_to_every_host(plan):
    """The figures in docs/vms.md."""
    rates = [GHZ_2_4 - 240_000 + number * 480 // 99 * 1000 for number in range(100)]
    assert (max(rates) - min(rates)) * 10**6 == 200 * GHZ_2_4
    hosts = [host(f"h{number}", rate) for number, rate in enumerate(rates)]
    placed = plan(files(hosts, vm(replicas=300)))["placed"].values()
    assert len({entry["node"] for entry in placed}) == 100
    assert {entry["migration_targets"] for entry in placed} == {99}
    assert {rates.count(entry["tsc_hz"]) - 1 for entry in placed} == {0}


_near = st.integers(-900, 900).map(lambda khz: GHZ_2_4 + khz * 1000) | st.just(GHZ_2_0)
_counters = st.none() | st.builds(Tsc, _near, st.sampled_from([False, False, True]))
_keys = st.fixed_dictionaries(
    {"cpu": st.sampled_from("123"), "replicas": st.sampled_from("123")},
    optional={
        "invtsc": st.just(True),
        "reenlightenment": st.just(True),
        "tsc_hz": _near.map(str),
        "qos": st.just("dedicated"),
        "numa": st.just("bind"),
        "memory": st.just("6Gi"),
    },
)


@settings(max_examples=60)
@given(
    st.lists(_counters, min_size=2, max_size=6),
    st.lists(_keys, min_size=1, max_size=3),
    st.sampled_from(StrategyName),
    st.lists(st.integers(0, 5), max_size=4),
)
def test_through_a_chain_of_drains_a_rate_fits_and_never_drifts(counters, vms, strategy, drains):
    plain = [node(f"n{number}") for number in range(len(counters))]
    nodes = [
        replace(n, attributes=replace(n.attributes, tsc=t))
        for n, t in zip(plain, counters, strict=True)
    ]
    wanted = items_of(
        read_workload({"name": f"v{n}", "type": "vm", **k}) for n, k in enumerate(vms)
    )
    running, born_with = [], {}
    for drain in [[], *([nodes[each % len(nodes)].name] for each in drains)]:
        result = make_plan(
            build_plan_input(nodes, running, wanted, AuctionConfig(strategy=strategy), drain)
        )
        placed = plan_document(result, 0)["placed"]
        for name, entry in placed.items():
            rate, tsc = entry.get("tsc_hz"), counters[int(entry["node"][1:])]
            assert born_with.setdefault(name, rate) == rate
            if rate:
                assert abs(rate - tsc.hz) * 4000 <= tsc.hz or (tsc.scalable and rate < tsc.hz)
            assert entry["migration_targets"] == _takers(result, name, entry)
        running = [RunningInstance(result.plan_input.item(n), e["node"]) for n, e in placed.items()]
        wanted = [each.item for each in running]


def _takers(result, name, entry):
    workload = result.plan_input.item(name).workload
    answers = (
        mismatch(each.node_info.name, each.node_info.attributes, workload.constraints)
        or fit(each.node_state, workload.request)
        for each in result.nodes
        if each.node_info.name != entry["node"] and entry["migratable"]
    )
    return sum(not isinstance(each, Refusal) for each in answers)
