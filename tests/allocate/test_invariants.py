"""Generated machines, under random sequences of add, resize, remove and hotplug."""

import copy
from itertools import combinations

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from corelot.allocate.admission import admit, resize
from corelot.allocate.hotplug import heal, refit
from corelot.allocate.node_state import Grant, Ledger
from corelot.allocate.placement import place
from corelot.allocate.pools.layout import lay_out
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.workload import Qos, Site
from tests.support.machines import ledger_of, requests, topologies, without


def books(ledger):
    def nonzero(amounts):
        return {name: amount for name, amount in amounts.items() if amount}

    cells = {n: replace(room, amounts=nonzero(room.amounts)) for n, room in ledger.cells.items()}
    return copy.deepcopy(
        (
            ledger.grants,
            ledger.open,
            ledger.held_isolated,
            ledger.demand,
            nonzero(ledger.amounts),
            cells,
        )
    )


def floor(requests_in_millicores):
    return max(-(-sum(requests_in_millicores) // 1000), bool(requests_in_millicores))


class OneMachine(RuleBasedStateMachine):
    @initialize(topology=topologies(), reserved=st.sampled_from([None, "", "0"]))
    def boot(self, topology, reserved):
        self.machine, self.offline, self.ever_unplugged = topology, EMPTY, False
        self.ledger = ledger_of(topology, reserved)
        self.reserved = self.ledger.capacity.reserved
        self.pools, self.count = lay_out(self.ledger, {}), 0

    def decide(self, decision, name, *arguments):
        before = books(self.ledger)
        answer = decision(self.ledger, *arguments)
        assert books(self.ledger) == before, "deciding changes nothing"
        again = decision(self.rebuilt(), *arguments)
        if isinstance(answer, Grant):
            assert again == answer, "equal input gives equal output"
            self.check_grant(answer)
            self.move_to(self.ledger.with_grant(name, answer), asked=name)
        else:
            assert again.message == answer.message
            assert any(character.isdigit() for character in answer.message)
        return answer

    def rebuilt(self):
        backwards = dict(reversed(self.ledger.grants.items()))
        return Ledger.empty(self.ledger.capacity).with_grants(backwards)

    def check_grant(self, grant):
        wanted, topology = grant.request, self.ledger.capacity.topology
        site = wanted.site or Site()
        near = {each.node for each in topology.devices or () if site.near in each.names} - {None}
        assert bool(grant.nodes) == (wanted.numa != "any" or bool(near))
        assert (site.numa_nodes or CpuSet.of(near)) in (EMPTY, grant.nodes)
        assert site.cpus in (EMPTY, grant.cpus)
        if wanted.qos is not Qos.DEDICATED:
            assert not grant.cpus
        elif wanted.numa == "exclusive":
            assert len(grant.cpus) >= wanted.millicores // 1000
        elif wanted.whole_cores:
            assert all(core <= grant.cpus for core in topology.cores if core & grant.cpus)
            assert 0 <= len(grant.cpus) - wanted.millicores // 1000 < topology.threads_per_core
        else:
            assert len(grant.cpus) == wanted.millicores // 1000
        if grant.nodes:
            assert grant.cpus <= CpuSet.union(n.cpus for n in topology.numa if n.id in grant.nodes)

    def move_to(self, ledger, asked=None):
        for name, old in self.ledger.grants.items():
            if name != asked and name in ledger.grants:
                assert old.cpus - self.offline <= ledger.grants[name].cpus, "exclusive CPUs stay"
        pools = lay_out(ledger, self.pools)
        self.check_pool_moves(ledger, pools)
        self.ledger, self.pools = ledger, pools

    def check_pool_moves(self, ledger, pools):
        """A pool gives a CPU up only if it lost it, shrank, or must make way on that node."""
        bound = {
            n for g in ledger.grants.values() if g.request.qos is Qos.SHARED for n in g.millicores
        }
        shared = [cpus for name, cpus in self.pools.items() if name not in ("reserve", "reclaim")]
        overlapped = CpuSet.union(a & b for a, b in combinations(shared, 2))
        for name in {"a", "b"} & set(pools) & set(self.pools):
            could_keep = (self.pools[name] & ledger.open) - overlapped
            kept = could_keep & pools[name]
            if not bound:
                assert len(kept) >= min(len(could_keep), len(pools[name]) - len(overlapped))
                continue
            due = sum(
                floor([g.millicores[n] for g in self.members(ledger, name) if n in g.millicores])
                for n in bound
            )
            elsewhere = could_keep - ledger.capacity.cpus_on(CpuSet.of(bound))
            assert len(kept) >= min(len(elsewhere), len(pools[name]) - due - len(overlapped))

    @staticmethod
    def members(ledger, pool):
        return [
            g for g in ledger.grants.values() if ledger.shares(g.request) and g.request.pool == pool
        ]

    @rule(wanted=requests)
    def add(self, wanted):
        self.count += 1
        self.decide(admit, f"w{self.count}", wanted)

    @precondition(lambda self: self.ledger.grants)
    @rule(data=st.data(), cpu=st.integers(1, 6), memory=st.sampled_from([0, 1 << 30, 9 << 30]))
    def change_size(self, data, cpu, memory):
        name = data.draw(st.sampled_from(sorted(self.ledger.grants)))
        old = self.ledger.grants[name]
        cpu = len(old.request.named_cpus) or cpu
        wanted = replace(old.request, millicores=cpu * 1000, memory=memory)
        new = self.decide(resize, name, name, wanted)
        if isinstance(new, Grant):
            assert old.nodes <= new.nodes
            assert self.ever_unplugged or old.cpus <= new.cpus or new.cpus <= old.cpus

    @precondition(lambda self: self.ledger.grants)
    @rule(data=st.data())
    def remove(self, data):
        name = data.draw(st.sampled_from(sorted(self.ledger.grants)))
        self.move_to(heal(self.ledger.without(name)))

    @precondition(lambda self: self.count > 4)
    @rule(data=st.data())
    def hotplug(self, data):
        cpu = data.draw(st.sampled_from(list(self.machine.cpus)))
        offline = CpuSet(self.offline.mask ^ 1 << cpu)
        if offline != self.machine.cpus:
            self.offline, self.ever_unplugged = offline, True
            capacity = ledger_of(without(self.machine, offline), str(self.reserved)).capacity
            self.move_to(refit(capacity, self.ledger.grants))

    def placements(self):
        return {name: place(self.ledger, self.pools, g) for name, g in self.ledger.grants.items()}

    @invariant()
    def exclusive_cpus_are_never_shared_offline_or_reserved(self):
        placements = self.placements()
        for name, grant in self.ledger.grants.items():
            assert grant.cpus.isdisjoint(self.offline | self.reserved)
            assert (grant.cpus & self.machine.isolated) == (
                grant.cpus if grant.request.isolated else EMPTY
            )
            assert grant.cpus <= (grant.request.named_cpus or grant.cpus)
            core = CpuSet.union(core for core in self.machine.cores if core & grant.cpus)
            for other, placed in placements.items():
                if other == name or (placed.pool == "reclaim" and grant.request.lend):
                    continue
                assert placed.cpus.isdisjoint(core if placed.pool == "reclaim" else grant.cpus)

    @invariant()
    def no_running_workload_has_an_empty_set(self):
        for name, placed in self.placements().items():
            assert placed.nodes
            assert placed.cpus <= self.machine.cpus - self.offline
            assert placed.cpus & self.machine.isolated <= self.ledger.grants[name].cpus
            if not self.ever_unplugged:
                assert not placed.degraded
                assert placed.cpus or placed.pool == "reclaim"
            elif not placed.cpus and placed.pool != "reclaim":
                assert not self.ledger.open | (self.reserved - self.offline), "paused with cause"

    @invariant()
    def nothing_is_promised_twice(self):
        assert books(self.rebuilt()) == books(self.ledger)
        rooms = [self.ledger, *self.ledger.cells.values()]
        assert all(left >= 0 for room in rooms for left in room.amounts.values())

    @precondition(lambda self: not self.ever_unplugged)
    @invariant()
    def pools_hold_their_requests(self):
        everyone = []
        for pool in ("share", "a", "b"):
            members = self.members(self.ledger, pool)
            asked = [grant.request.millicores for grant in members]
            everyone += asked
            assert len(self.pools.get(pool, EMPTY)) >= floor(asked)
            for node in self.machine.numa:
                due = [
                    grant.millicores[node.id] for grant in members if node.id in grant.millicores
                ]
                assert len(self.pools.get(pool, EMPTY) & node.cpus) >= floor(due)
        assert len(self.ledger.open) >= floor(everyone)

    @invariant()
    def laying_out_again_moves_nothing(self):
        assert lay_out(self.ledger, self.pools) == self.pools


TestOneMachine = OneMachine.TestCase
TestOneMachine.settings = settings(
    max_examples=max(settings.default.max_examples, 200), stateful_step_count=30
)
