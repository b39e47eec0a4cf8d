"""The queue against stand-in nodes, on a clock that skips ahead instead of waiting."""

import asyncio
from collections import Counter

import pytest

from corelot.allocate.admission import admit
from corelot.auction.types import NodeInfo, items_of
from corelot.kube.scheduler.queue import QueueFullError, SchedulingQueue
from corelot.model.node import NodeAttributes
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import AuctionConfig
from tests.support.clock import SkippingLoop
from tests.support.clusters import workload
from tests.support.machines import dedicated, even, node_state_of


def simulated(test):
    def run():
        with asyncio.Runner(loop_factory=SkippingLoop) as runner:
            runner.run(test())

    return run


class Nodes:
    """Each has 24 CPUs. A fault is a coroutine that runs before or after a call takes effect."""

    def __init__(self, *names, **options):
        self.node_states = {name: node_state_of(even(1, 24, 1)) for name in names}
        self.faults, self.refusing, self.fenced = {}, set(), set()
        self.calls, self.starts, self.reports, self.placed = Counter(), Counter(), [], {}
        self.queue = SchedulingQueue(self, self.take, **options)
        self.task = asyncio.create_task(self.queue.run())

    def take(self, report):
        self.reports.append(report)
        self.placed |= report.placed

    def submit(self, name, cpu=1, replicas=1, trace=None):
        self.queue.submit(items_of([workload(name, dedicated(cpu), replicas)]), trace)

    async def at(self, *point):
        self.calls[point] += 1
        if point in self.faults:
            await self.faults[point]()

    async def nodes(self):
        await self.at("list")
        return list(self.node_states)

    async def state(self, node):
        await self.at("state", node)
        state = NodeInfo(node, NodeAttributes(), self.node_states[node])
        await self.at("answer", node)
        return state

    async def commit(self, commit):
        await self.at("commit", commit.node)
        refused = {}
        for item, _ in commit.work if commit.id not in self.fenced else ():
            node_state = self.node_states[commit.node]
            allocation = admit(node_state, item.workload.request)
            if commit.node in self.refusing or isinstance(allocation, Refusal):
                refused[item.name] = Refusal(Reason.CPU, str)
            else:
                self.node_states[commit.node] = node_state.with_allocation(item.name, allocation)
                self.starts[item.name] += 1
        await self.at("committed", commit.node)
        return refused

    async def confirm(self, commit):
        await self.at("confirm", commit.node)
        self.fenced.add(commit.id)
        return self.node_states[commit.node].allocations


async def fail():
    raise ConnectionError


def takes(seconds):
    return lambda: asyncio.sleep(seconds)


@simulated
async def test_submissions_coalesce_into_one_round_with_one_commit_per_node():
    nodes = Nodes("a", "b")
    nodes.faults["state", "a"] = takes(0.1)
    nodes.submit("web", replicas=3, trace="first")
    nodes.submit("web", replicas=3, trace="second")
    await asyncio.sleep(0.05)
    nodes.submit("late")
    await asyncio.sleep(60)
    assert nodes.starts == dict.fromkeys(["web.0", "web.1", "web.2", "late.0"], 1)
    assert (nodes.queue.metrics.rounds, nodes.calls["commit", "a"], nodes.calls["commit", "b"]) == (
        1,
        1,
        1,
    )
    assert {report.trace for report in nodes.reports} == {"first"}


@simulated
async def test_a_dead_node_stalls_nobody_is_asked_ever_less_and_gets_work_on_its_return():
    nodes = Nodes("dead", "b")
    nodes.faults["state", "dead"] = fail
    nodes.submit("db", cpu=24, replicas=2)
    await asyncio.sleep(0.001)
    assert nodes.placed == {"db.0": "b"}
    await asyncio.sleep(120)
    assert nodes.queue.poller.failed_requests == nodes.calls["state", "dead"] == 12
    nodes.faults.clear()
    await asyncio.sleep(31)
    assert nodes.placed == {"db.0": "b", "db.1": "dead"}


@simulated
async def test_a_hung_node_costs_one_round_its_grace_and_later_rounds_nothing():
    nodes = Nodes("hung", "b")
    nodes.faults["state", "hung"] = takes(9999)
    nodes.submit("first")
    await asyncio.sleep(0.26)
    nodes.submit("second")
    await asyncio.sleep(0.001)
    assert nodes.placed == {"first.0": "b", "second.0": "b"}


@simulated
async def test_slow_nodes_get_work_and_what_fits_nowhere_causes_no_endless_rounds():
    nodes = Nodes("a", "b")
    nodes.faults = {("state", "a"): takes(1), ("state", "b"): takes(1.7)}
    nodes.submit("db", cpu=24, replicas=3)
    await asyncio.sleep(60)
    rounds = nodes.queue.metrics.rounds
    await asyncio.sleep(600)
    assert (sorted(nodes.placed.values()), nodes.queue.metrics.rounds) == (["a", "b"], rounds)


@simulated
async def test_work_that_a_node_refuses_goes_elsewhere():
    nodes = Nodes("a", "b")
    nodes.refusing.add("a")
    nodes.submit("web")
    await asyncio.sleep(1)
    assert nodes.placed == {"web.0": "b"}


@simulated
async def test_an_unanswered_commit_is_confirmed_by_asking():
    for point in ("commit", "committed"):
        nodes = Nodes("a", "b")
        nodes.faults = {(point, "a"): takes(9999), ("confirm", "a"): fail}
        nodes.submit("web")
        await asyncio.sleep(100)
        nodes.submit("web")
        nodes.submit("other")
        await asyncio.sleep(100)
        assert nodes.placed == {"other.0": "b"}
        nodes.faults.clear()
        await asyncio.sleep(100)
        assert nodes.starts == {"web.0": 1, "other.0": 1}
        assert "web.0" in nodes.placed


@simulated
async def test_a_node_that_is_missing_from_a_listing_may_still_have_started_its_work():
    nodes = Nodes("a", "b")
    nodes.faults["committed", "a"] = takes(5)
    nodes.submit("web")
    await asyncio.sleep(1)
    del nodes.node_states["a"]
    nodes.submit("other")
    await asyncio.sleep(60)
    assert nodes.starts == {"web.0": 1, "other.0": 1}


@simulated
async def test_nodes_that_are_all_slow_still_share_replicas_and_a_gang():
    for latest, gang in ((0.9, False), (0.9, True), (5, True)):
        nodes = Nodes("a", "b")
        nodes.faults = {("state", "a"): takes(0.4), ("state", "b"): takes(latest)}
        nodes.queue.submit(items_of([workload("w", dedicated(24 if gang else 1), 2, gang=gang)]))
        await asyncio.sleep(60)
        assert sorted(nodes.placed.values()) == ["a", "b"]


@simulated
async def test_room_that_appears_while_a_slow_answer_is_on_its_way_is_not_missed():
    nodes = Nodes("a", "tiny")
    nodes.node_states["tiny"] = node_state_of(even(1, 1, 1))
    nodes.submit("first", cpu=24)
    await asyncio.sleep(1)
    nodes.faults["answer", "a"] = takes(2)
    nodes.submit("second", cpu=24)
    await asyncio.sleep(1)
    nodes.node_states["a"] = nodes.node_states["a"].without("first.0")
    nodes.queue.room_appeared()
    await asyncio.sleep(60)
    assert list(nodes.node_states["a"].allocations) == ["second.0"]


@simulated
async def test_max_starting_counts_commits_that_are_under_way():
    nodes = Nodes("a", "b", config=AuctionConfig(max_starting=1))
    nodes.faults["committed", "a"] = takes(5)
    nodes.submit("first")
    await asyncio.sleep(1)
    nodes.submit("second")
    await asyncio.sleep(1)
    assert nodes.reports[-1].refused["second.0"].reason == "max_starting"
    await asyncio.sleep(60)
    assert nodes.starts == {"first.0": 1, "second.0": 1}


@simulated
async def test_the_node_list_is_asked_for_until_it_comes():
    nodes = Nodes("a")
    nodes.faults["list",] = fail
    nodes.submit("web")
    await asyncio.sleep(5)
    nodes.faults.clear()
    await asyncio.sleep(30)
    assert nodes.placed == {"web.0": "a"}


@simulated
async def test_room_freed_while_other_work_is_being_placed_is_there_afterwards():
    nodes = Nodes("a")
    nodes.submit("first", cpu=16)
    await asyncio.sleep(1)
    nodes.faults["commit", "a"] = takes(0.1)
    nodes.submit("small", cpu=8)
    await asyncio.sleep(0.05)
    nodes.node_states["a"] = nodes.node_states["a"].without("first.0")
    nodes.queue.room_appeared()
    nodes.submit("second", cpu=16)
    await asyncio.sleep(1)
    assert sorted(nodes.node_states["a"].allocations) == ["second.0", "small.0"]


@simulated
async def test_refused_work_waits_for_room_unless_it_is_withdrawn():
    nodes = Nodes("a")
    nodes.submit("db", cpu=24, replicas=3)
    await asyncio.sleep(60)
    assert sorted(nodes.reports[0].refused) == ["db.1", "db.2"]
    nodes.queue.withdraw(["db.1"])
    nodes.node_states["a"] = nodes.node_states["a"].without("db.0")
    nodes.queue.room_appeared()
    await asyncio.sleep(0.001)
    assert (list(nodes.node_states["a"].allocations), nodes.queue.queued) == (["db.2"], 0)


@simulated
async def test_the_queue_is_bounded_and_takes_a_submission_whole_or_not_at_all():
    nodes = Nodes("a", most_queued=3)
    nodes.submit("web", replicas=2)
    with pytest.raises(QueueFullError, match="2 of 3"):
        nodes.submit("more", replicas=2)
    assert nodes.queue.queued == 2


@simulated
async def test_a_large_batch_is_cut_into_rounds_by_priority():
    nodes = Nodes("a", most_in_round=2)
    ranked = [workload(f"p{priority}", dedicated(8), priority=priority) for priority in range(5)]
    nodes.queue.submit(items_of(ranked))
    await asyncio.sleep(60)
    assert (sorted(nodes.starts), nodes.queue.metrics.rounds) == (["p2.0", "p3.0", "p4.0"], 3)
