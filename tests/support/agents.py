"""States of an agent, reached through its own decisions."""

from corelot.agent.state import transitions
from corelot.agent.state.after_restart import recover
from corelot.agent.store.state_store import Stored
from corelot.host.enforcer import ProcessId
from corelot.model.node import AgentSettings
from tests.support.machines import even


def running(*workloads, topology=None):
    state = recover(Stored(), AgentSettings(), topology or even(), node="n", boot="boot")
    state, _ = transitions.apply(state, workloads)
    state = transitions.admit_queued(state)
    assert not state.refusals
    for pid, instance in enumerate(state.instances.values(), start=100):
        state = state.with_instance(instance.started(ProcessId(pid, 1)).running())
    return state
