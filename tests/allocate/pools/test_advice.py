import pytest

from corelot.allocate.placement import place
from corelot.allocate.pools.advice import Advice, BadAdviceError, Block, StaleAdviceError
from corelot.allocate.pools.layout import lay_out
from corelot.allocate.pools.validate_advice import validate_advice
from tests.support.machines import cpus, dedicated, even, holding, node_state_of, request

EMPTY_MACHINE = node_state_of(even(2, 4), "0,8")
SHARED = holding(EMPTY_MACHINE, web=request(cpu=1), job=request("reclaimed"))


def block(size, *pools, **more):
    return Block(size=size, pools=pools, **more)


def advised(node_state, *blocks, previous=None, **members):
    advice = validate_advice(node_state, Advice(blocks=blocks, members=members), {})
    return lay_out(node_state, previous or {}, advice)


def test_pools_overlap_only_by_a_common_block():
    pools = advised(SHARED, block(4, "share"), block(2, "share", "reclaim"), block(6, "reclaim"))
    assert (len(pools["share"]), len(pools["reclaim"])) == (6, 8)
    assert len(pools["share"] & pools["reclaim"]) == 2


def test_reclaim_gets_the_node_that_services_are_not_on():
    pools = advised(SHARED, block(4, "share"), block(6, "reclaim"))
    assert pools["share"] <= cpus("4-7,12-15")
    assert pools["reclaim"] == cpus("1-3,9-11")


def test_growing_one_pool_moves_no_other():
    node_state = holding(SHARED, a=request(pool="a"), b=request(pool="b"))
    rest = block(4, "b"), block(2, "share"), block(2, "reclaim")
    before = advised(node_state, block(2, "a"), *rest)
    after = advised(node_state, *rest, block(4, "a"), previous=before)
    assert before["a"] <= after["a"]
    assert (after["b"], after["share"]) == (before["b"], before["share"])


def test_the_order_and_ids_of_blocks_decide_nothing():
    blocks = [
        block(2, "share", id="x"),
        block(3, "share", "reclaim", id="y"),
        block(3, "a", id="z"),
    ]
    renamed = [Block(size=each.size, pools=each.pools, id="other") for each in reversed(blocks)]
    assert advised(SHARED, *blocks) == advised(SHARED, *renamed)


@pytest.mark.parametrize(("lend", "lent"), [(True, 2), (False, 0)])
def test_dedicated_cpus_are_lent_only_if_allowed_and_the_rest_applies(lend, lent):
    node_state = holding(SHARED, db=dedicated(4, numa="bind", lend=lend))
    node, own = node_state.allocations["db"].numa_nodes.first, {"holders": ("db",)}
    pools = advised(
        node_state,
        block(2, numa_node=node, **own),
        block(2, "reclaim", "share", numa_node=node, **own),
        block(2, "share"),
        block(4, "reclaim"),
    )
    assert len(pools["reclaim"] & node_state.allocations["db"].cpus) == lent
    assert (len(pools["reclaim"]), len(pools["share"])) == (4 + lent, 2)


def test_without_a_block_reclaim_gets_what_is_left():
    pools = advised(SHARED, block(4, "share"))
    assert pools["reclaim"] == SHARED.unallocated - pools["share"]


@pytest.mark.parametrize(("held", "floor"), [(2, 3), (12, 1)])
def test_with_nothing_left_reclaim_gets_a_floor_on_shared_cpus(held, floor):
    node_state = holding(SHARED, db=dedicated(held))
    pools = advised(node_state, block(held, holders=("db",)), block(14 - held, "share"))
    assert len(pools["reclaim"]) == floor
    assert pools["reclaim"] <= pools["share"]


def test_bound_work_gets_cpus_on_its_node_from_advice_that_names_no_node():
    node_state = holding(SHARED, near=request(cpu=2, numa="bind"))
    pools = advised(node_state, block(3, "share"))
    placed = place(node_state, pools, node_state.allocations["near"])
    assert (len(pools["share"]), placed.degraded) == (3, False)


def test_a_member_in_fallback_runs_on_every_shared_pool():
    pools = advised(SHARED, block(2, "a"), block(2, "share"), web="fallback")
    placed = place(SHARED, pools, SHARED.allocations["web"], moved_to="fallback")
    assert placed.cpus == pools["a"] | pools["share"]


def test_a_member_that_advice_leaves_out_stays_where_it_is():
    advice = Advice(blocks=(block(2, "a"), block(2, "share")))
    assert validate_advice(SHARED, advice, {"web": "a", "gone": "a"}).members == {"web": "a"}


@pytest.mark.parametrize(
    ("blocks", "members", "words"),
    [
        (
            [block(2, "share", numa_node=7, id="x")],
            {},
            "block x of share is on NUMA node 7; there are 0, 1",
        ),
        (
            [block(7, "share", numa_node=0, id="x")],
            {},
            "block x of share needs 7 CPUs; NUMA node 0 has 6",
        ),
        ([block(8, "share"), block(7, "a", id="y")], {}, "y of a needs 7 CPUs; the machine has 6"),
        ([block(-1, "share")], {}, "negative size"),
        ([block(2, "share"), block(0, "a")], {}, "the pool a has no CPUs"),
        ([block(2, "share", "reserve")], {}, "'reserve' is no pool that advice can size"),
        ([block(2, "share")], {"web": "a"}, "web is in the pool a, which the advice does not have"),
        ([block(2, "share"), block(2, "reclaim")], {"web": "reclaim"}, "cannot be in the pool"),
        ([block(2, holders=("a", "b"))], {}, "cannot share CPUs"),
    ],
)
def test_bad_advice_is_refused_with_its_cause(blocks, members, words):
    with pytest.raises(BadAdviceError, match=words) as refusal:
        advised(SHARED, *blocks, **members)
    assert not isinstance(refusal.value, StaleAdviceError)


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        ([block(14, "share")], "does not know the dedicated instance db"),
        ([block(2, "share"), block(4, holders=("db",))], "gives db 4 CPUs, and that holds 2"),
        ([block(2, "share"), block(2, holders=("db",), numa_node=1)], "on NUMA node 1"),
        ([block(2, "share"), block(2, holders=("old",))], "old, which is no dedicated instance"),
        ([block(2, holders=("db",))], "web is in the pool share"),
    ],
)
def test_advice_for_other_work_is_stale(blocks, words):
    with pytest.raises(StaleAdviceError, match=words):
        advised(holding(SHARED, db=dedicated(2)), *blocks)
