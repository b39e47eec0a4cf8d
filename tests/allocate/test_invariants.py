"""Generated machines, under random sequences of add, resize, remove and hotplug."""

import copy
from itertools import combinations

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from corelot.allocate.admission import admit, resize
from corelot.allocate.hotplug import heal, refit
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.placement import place
from corelot.allocate.pools.layout import lay_out
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.workload import ExplicitPlacement, Qos
from tests.support.machines import node_state_of, requests, topologies, without


def books(node_state):
    def nonzero(amounts):
        return {name: amount for name, amount in amounts.items() if amount}

    cells = {
        n: replace(room, amounts=nonzero(room.amounts)) for n, room in node_state.numa_free.items()
    }
    return copy.deepcopy(
        (
            node_state.allocations,
            node_state.unallocated,
            node_state.held_isolated,
            node_state.demand,
            nonzero(node_state.amounts),
            cells,
        )
    )


def floor(requests_in_millicores):
    return max(-(-sum(requests_in_millicores) // 1000), bool(requests_in_millicores))


class OneMachine(RuleBasedStateMachine):
    @initialize(topology=topologies(), reserved=st.sampled_from([None, "", "0"]))
    def boot(self, topology, reserved):
        self.machine, self.offline, self.ever_unplugged = topology, EMPTY, False
        self.node_state = node_state_of(topology, reserved)
        self.reserved = self.node_state.allocatable.reserved
        self.pools, self.count = lay_out(self.node_state, {}), 0

    def decide(self, decision, name, *arguments):
        before = books(self.node_state)
        answer = decision(self.node_state, *arguments)
        assert books(self.node_state) == before, "deciding changes nothing"
        again = decision(self.rebuilt(), *arguments)
        if isinstance(answer, Allocation):
            assert again == answer, "equal input gives equal output"
            self.check_allocation(answer)
            self.move_to(self.node_state.with_allocation(name, answer), asked=name)
        else:
            assert again.message == answer.message
            assert any(character.isdigit() for character in answer.message)
        return answer

    def rebuilt(self):
        backwards = dict(reversed(self.node_state.allocations.items()))
        return NodeState.empty(self.node_state.allocatable).with_allocations(backwards)

    def check_allocation(self, allocation):
        wanted, topology = allocation.request, self.node_state.allocatable.topology
        explicit = wanted.explicit or ExplicitPlacement()
        near = {
            each.numa_node for each in topology.devices or () if explicit.near in each.names
        } - {None}
        assert bool(allocation.numa_nodes) == (wanted.numa != "any" or bool(near))
        assert (explicit.numa_nodes or CpuSet.of(near)) in (EMPTY, allocation.numa_nodes)
        assert explicit.cpus in (EMPTY, allocation.cpus)
        if wanted.qos is not Qos.DEDICATED:
            assert not allocation.cpus
        elif wanted.numa == "exclusive":
            assert len(allocation.cpus) >= wanted.millicores // 1000
        elif wanted.whole_cores:
            assert all(core <= allocation.cpus for core in topology.cores if core & allocation.cpus)
            assert 0 <= len(allocation.cpus) - wanted.millicores // 1000 < topology.threads_per_core
        else:
            assert len(allocation.cpus) == wanted.millicores // 1000
        if allocation.numa_nodes:
            assert allocation.cpus <= CpuSet.union(
                n.cpus for n in topology.numa if n.id in allocation.numa_nodes
            )

    def move_to(self, node_state, asked=None):
        for name, old in self.node_state.allocations.items():
            if name != asked and name in node_state.allocations:
                assert old.cpus - self.offline <= node_state.allocations[name].cpus, (
                    "exclusive CPUs stay"
                )
        pools = lay_out(node_state, self.pools)
        self.check_pool_moves(node_state, pools)
        self.node_state, self.pools = node_state, pools

    def check_pool_moves(self, node_state, pools):
        """A pool gives a CPU up only if it lost it, shrank, must make way on that node, or a
        sibling of it became dedicated."""
        dedicated = node_state.allocatable.eligible - node_state.unallocated
        ordinary = node_state.unallocated - node_state.topology.with_siblings(
            dedicated | node_state.held_isolated
        )
        bound = {
            n
            for g in node_state.allocations.values()
            if g.request.qos is Qos.SHARED
            for n in g.millicores
        }
        shared = [cpus for name, cpus in self.pools.items() if name not in ("reserve", "reclaim")]
        overlapped = CpuSet.union(a & b for a, b in combinations(shared, 2))
        for name in {"a", "b"} & set(pools) & set(self.pools):
            could_keep = (self.pools[name] & ordinary) - overlapped
            kept = could_keep & pools[name]
            if not bound:
                assert len(kept) >= min(len(could_keep), len(pools[name]) - len(overlapped))
                continue
            due = sum(
                floor(
                    [g.millicores[n] for g in self.members(node_state, name) if n in g.millicores]
                )
                for n in bound
            )
            neighbour_cpus = could_keep - node_state.allocatable.cpus_on(CpuSet.of(bound))
            assert len(kept) >= min(len(neighbour_cpus), len(pools[name]) - due - len(overlapped))

    @staticmethod
    def members(node_state, pool):
        return [
            g
            for g in node_state.allocations.values()
            if node_state.shares(g.request) and g.request.pool == pool
        ]

    @rule(wanted=requests)
    def add(self, wanted):
        self.count += 1
        self.decide(admit, f"w{self.count}", wanted)

    @precondition(lambda self: self.node_state.allocations)
    @rule(data=st.data(), cpu=st.integers(1, 6), memory=st.sampled_from([0, 1 << 30, 9 << 30]))
    def change_size(self, data, cpu, memory):
        name = data.draw(st.sampled_from(sorted(self.node_state.allocations)))
        old = self.node_state.allocations[name]
        cpu = len(old.request.named_cpus) or cpu
        wanted = replace(old.request, millicores=cpu * 1000, memory=memory)
        new = self.decide(resize, name, name, wanted)
        if isinstance(new, Allocation):
            assert old.numa_nodes <= new.numa_nodes
            assert self.ever_unplugged or old.cpus <= new.cpus or new.cpus <= old.cpus

    @precondition(lambda self: self.node_state.allocations)
    @rule(data=st.data())
    def remove(self, data):
        name = data.draw(st.sampled_from(sorted(self.node_state.allocations)))
        self.move_to(heal(self.node_state.without(name)))

    @precondition(lambda self: self.count > 4)
    @rule(data=st.data())
    def hotplug(self, data):
        cpu = data.draw(st.sampled_from(list(self.machine.cpus)))
        offline = CpuSet(self.offline.mask ^ 1 << cpu)
        if offline != self.machine.cpus:
            self.offline, self.ever_unplugged = offline, True
            allocatable = node_state_of(
                without(self.machine, offline), str(self.reserved)
            ).allocatable
            self.move_to(refit(allocatable, self.node_state.allocations))

    def placements(self):
        return {
            name: place(self.node_state, self.pools, g)
            for name, g in self.node_state.allocations.items()
        }

    @invariant()
    def exclusive_cpus_are_never_shared_offline_or_reserved(self):
        placements = self.placements()
        for name, allocation in self.node_state.allocations.items():
            assert allocation.cpus.isdisjoint(self.offline | self.reserved)
            assert (allocation.cpus & self.machine.isolated) == (
                allocation.cpus if allocation.request.isolated else EMPTY
            )
            assert allocation.cpus <= (allocation.request.named_cpus or allocation.cpus)
            core = CpuSet.union(core for core in self.machine.cores if core & allocation.cpus)
            for other, placed in placements.items():
                if other == name or (placed.pool == "reclaim" and allocation.request.lend):
                    continue
                assert placed.cpus.isdisjoint(core if placed.pool == "reclaim" else allocation.cpus)

    @invariant()
    def no_running_workload_has_an_empty_set(self):
        for name, placed in self.placements().items():
            assert placed.numa_nodes
            assert placed.cpus <= self.machine.cpus - self.offline
            assert placed.cpus & self.machine.isolated <= self.node_state.allocations[name].cpus
            if not self.ever_unplugged:
                assert not placed.degraded
                assert placed.cpus or placed.pool == "reclaim"
            elif not placed.cpus and placed.pool != "reclaim":
                assert not self.node_state.unallocated | (self.reserved - self.offline), (
                    "paused with cause"
                )

    @invariant()
    def nothing_is_promised_twice(self):
        assert books(self.rebuilt()) == books(self.node_state)
        rooms = [self.node_state, *self.node_state.numa_free.values()]
        assert all(left >= 0 for room in rooms for left in room.amounts.values())

    @precondition(lambda self: not self.ever_unplugged)
    @invariant()
    def pools_hold_their_requests(self):
        everyone = []
        for pool in ("share", "a", "b"):
            members = self.members(self.node_state, pool)
            asked = [allocation.request.millicores for allocation in members]
            everyone += asked
            assert len(self.pools.get(pool, EMPTY)) >= floor(asked)
            for node in self.machine.numa:
                due = [
                    allocation.millicores[node.id]
                    for allocation in members
                    if node.id in allocation.millicores
                ]
                assert len(self.pools.get(pool, EMPTY) & node.cpus) >= floor(due)
        assert len(self.node_state.unallocated) >= floor(everyone)

    @invariant()
    def laying_out_again_moves_nothing(self):
        assert lay_out(self.node_state, self.pools) == self.pools


TestOneMachine = OneMachine.TestCase
TestOneMachine.settings = settings(
    max_examples=max(settings.default.max_examples, 200), stateful_step_count=30
)
