"""An agent's decisions, second by second, under made-up samples."""

from msgspec.structs import replace

from corelot.advise.usage import Sample, Usage
from corelot.agent.api.status_document import status_document
from corelot.agent.state import transitions
from corelot.agent.state.advice_step import AdviceStep
from corelot.agent.state.after_restart import recover
from corelot.agent.state.instance import Exit, Phase
from corelot.agent.store.state_store import Stored
from corelot.host.enforcer import ProcessId
from corelot.model.node import AgentSettings, LendingConfig, NodeConfig
from tests.support.machines import cpus


class Simulation:
    def __init__(self, topology, *workloads, reserved="", **lending):
        settings = AgentSettings(
            node_config=NodeConfig(reserved_cpus=cpus(reserved)),
            lending=LendingConfig(**{"ramp_up": 0, **lending}),
        )
        self.state = recover(Stored(), settings, topology, node="n", boot="boot")
        self.now, self.advice_step, self.pids = 0.0, AdviceStep(), iter(range(100, 10**6))
        self.apply(*workloads)

    def apply(self, *workloads):
        self.state, _ = transitions.apply(self.state, workloads)
        self.supervise()

    def supervise(self):
        """End what is being stopped, and start what is queued."""
        for name, each in self.state.instances.items():
            if each.ending:
                self.state = transitions.ended(self.state, name, Exit(143))
        for each in self.state.instances.values():
            if each.phase is Phase.QUEUED and not each.held:
                self.state = transitions.admit_queued(self.state, [each.name])
                assert each.name in self.state.node_state.allocations
                ramping = self.state.ramps_up(each.workload)
                started = each.started(ProcessId(next(self.pids), 1), ramping=ramping)
                self.state = self.state.with_instance(started.running())

    def run(self, seconds=1, *, unmanaged=0.0, memory=None, advise=True, **uses):
        """A use is given by workload: a number of CPUs, or a `Usage`. The paused use nothing."""
        for _ in range(seconds):
            self.now += 1
            usages = {}
            for name, allocation in self.state.node_state.allocations.items():
                use = uses.get(self.state.instances[name].workload.name)
                if use is not None:
                    usage = use if isinstance(use, Usage) else Usage(use)
                    paused = allocation.request.qos == "reclaimed" and not self.cpus(name)
                    usages[name] = replace(usage, cpu=0, wait=0) if paused else usage
            sample = Sample(time=self.now, instances=usages, unmanaged=unmanaged, memory=memory)
            self.state, self.verdict = self.advice_step.step(self.state, sample, advise=advise)
            self.supervise()
        return self

    def history(self, look, seconds, **options):
        return [look(self.run(1, **options)) for _ in range(seconds)]

    def cpus(self, name):
        return self.state.placement(name).cpus

    def pool(self, name):
        return self.state.pools[name]

    def shown(self, name):
        document = status_document(self.state, {})
        return document["placed"].get(name) or document["unplaced"][name]
