import pytest

from corelot.allocate.placement import place
from corelot.allocate.pools.layout import lay_out
from tests.support.machines import cpus, dedicated, even, holding, node_state_of, request


def test_share_gets_the_rest_and_reclaim_overlaps_it():
    node_state = holding(node_state_of(even(2, 16), "0,32"), db=dedicated(8, numa="bind"))
    assert node_state.allocations["db"].cpus == cpus("1-4,33-36")
    assert lay_out(node_state, {}) == {
        "reserve": cpus("0,32"),
        "share": cpus("5-31,37-63"),
        "reclaim": cpus("5-31,37-63"),
    }


def test_one_pool_grows_and_the_other_keeps_its_cpus():
    node_state = holding(
        node_state_of(even(4, 2)), a=request(cpu=2, pool="a"), b=request(cpu=4, pool="b")
    )
    before = lay_out(node_state, {})
    after = lay_out(holding(node_state, a2=request(cpu=2, pool="a")), before)
    assert after["b"] == before["b"]
    assert before["a"] <= after["a"]
    assert len(after["a"]) == 4


def test_a_pool_replaces_only_the_cpu_that_dedicated_work_took():
    node_state = holding(node_state_of(even(1, 8, 1)), a=request(cpu=3, pool="a"))
    after = lay_out(holding(node_state, db=dedicated(1)), lay_out(node_state, {}))
    assert after["a"] == cpus("0,2-3")


def test_a_bound_member_runs_on_its_pools_part_of_its_node():
    node_state = holding(
        node_state_of(even(2, 4, 1)),
        near=request(cpu=2, pool="web", numa="bind"),
        far=request(cpu=3, pool="web"),
    )
    pools = lay_out(node_state, {})
    placed = place(node_state, pools, node_state.allocations["near"])
    assert len(pools["web"]) == 5
    assert (placed.cpus, placed.numa_nodes) == (pools["web"] & cpus("0-3"), cpus("0"))
    assert place(node_state, pools, node_state.allocations["far"]).cpus == pools["web"]


def test_pools_overlap_rather_than_go_short():
    members = {
        name: request(cpu=cpu, pool=name) for name, cpu in [("a", 0.9), ("b", 0.2), ("c", 0.5)]
    }
    pools = lay_out(holding(node_state_of(even(1, 2, 1)), **members), {})
    assert [str(pools[name]) for name in "abc"] == ["0", "1", "1"]


@pytest.mark.parametrize(("lend", "reclaim"), [(False, ""), (True, "0-1")])
def test_batch_stays_off_a_dedicated_core_unless_it_is_lent(lend, reclaim):
    node_state = holding(
        node_state_of(even(1, 1, 2)), db=dedicated(1, lend=lend), job=request("reclaimed")
    )
    assert place(node_state, lay_out(node_state, {}), node_state.allocations["job"]).cpus == cpus(
        reclaim
    )


def test_a_cpu_cannot_be_lent_beside_a_sibling_that_is_not():
    node_state = holding(node_state_of(even(1, 2, 2)), a=dedicated(1, lend=True), b=dedicated(1))
    assert lay_out(node_state, {})["reclaim"] == cpus("1,3")


@pytest.mark.parametrize(
    ("reserved", "pool", "where"), [("0", "reserve", "0"), ("", "share", "0-3")]
)
def test_system_work_runs_on_the_reserved_cpus_or_in_share(reserved, pool, where):
    node_state = holding(node_state_of(even(1, 4, 1), reserved), ssh=request("system"))
    placed = place(node_state, lay_out(node_state, {}), node_state.allocations["ssh"])
    assert (placed.pool, placed.cpus) == (pool, cpus(where))
