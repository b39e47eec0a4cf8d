import pytest
from msgspec.structs import replace

from corelot.agent.api.status_document import status_document
from corelot.agent.state import attachment, transitions
from corelot.agent.state.after_restart import recover
from corelot.agent.state.instance import Exit, Phase, StopReason
from corelot.agent.store.state_store import Stored, header_of
from corelot.allocate.node_state import Allocation
from corelot.formats.text.struct_codec import decode, encode
from corelot.host.enforcer import ProcessId
from corelot.model.errors import CorelotError, InputError
from corelot.model.node import AgentSettings
from corelot.model.workload import Launch, MemoryPolicy
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.machines import TUNED, cpus, dedicated, even, explicit, request, without

NEW_COMMAND = Launch(command=("new",))


def shown(state, name):
    return status_document(state, {})["placed"][name]


def test_a_process_keeps_its_cpus_until_it_has_been_stopped():
    state, _ = transitions.stop(running(workload("db", dedicated(2))), ["db"])
    assert (state.instances["db.0"].ending, shown(state, "db.0")["cpus"]) == (
        StopReason.REMOVE,
        "1,9",
    )
    state = transitions.ended(state, "db.0", Exit(143))
    assert not state.instances
    assert not state.node_state.allocations


def test_an_update_that_does_not_fit_never_stops_the_process():
    state = running(workload("db", dedicated(2)))
    state, changes = transitions.apply(state, [workload("db", dedicated(99), launch=NEW_COMMAND)])
    assert changes == {"db.0": "restarted"}
    assert state.instances["db.0"].ending is None
    assert shown(state, "db.0")["pending"]["reason"] == "cpu"
    state, _ = transitions.apply(state, [workload("db", dedicated(2))])
    assert "pending" not in shown(state, "db.0")


@pytest.mark.parametrize(
    ("old", "new", "policy"),
    [
        (
            dedicated(2, explicit=explicit(near="eth0")),
            dedicated(2, explicit=explicit(near="eth1")),
            "preferred:1",
        ),
        (dedicated(2), dedicated(2, explicit=explicit(isolated=True)), ""),
        (request(), request(memory_policy=MemoryPolicy.INTERLEAVE), "interleave:0-1"),
        (dedicated(2, numa="bind"), dedicated(9, numa="bind", memory=1), "bind:0-1"),
    ],
)
def test_a_new_site_or_memory_policy_takes_a_new_process(old, new, policy):
    state = running(workload("db", old), topology=TUNED)
    state, changes = transitions.apply(state, [workload("db", new)])
    assert (changes, state.instances["db.0"].ending) == ({"db.0": "restarted"}, StopReason.UPDATE)
    assert state.memory_policy("db.0") == policy


def test_sites_are_stored_and_a_new_agent_goes_on_with_them():
    fast = workload("fast", dedicated(2, explicit=explicit(cpus="6-7", near="eth1", isolated=True)))
    state = running(
        fast, workload("vague", request(explicit=explicit(near="eth2"))), topology=TUNED
    )
    allocations = decode(encode(state.node_state.allocations), dict[str, Allocation])
    stored = Stored(header=header_of(state), instances=state.instances, allocations=allocations)
    again = recover(stored, AgentSettings(), TUNED, node="n", boot="boot")
    assert status_document(again, {}) == status_document(state, {})
    assert transitions.apply(again, [fast])[1] == {"fast.0": "unchanged"}
    assert "is not known" in shown(again, "vague.0")["warning"]


def test_a_service_whose_update_waits_restarts_as_it_was():
    state, _ = transitions.apply(
        running(workload("db", dedicated(2))), [workload("db", dedicated(99))]
    )
    db = shown(transitions.ended(state, "db.0", Exit(1)), "db.0")
    assert (db["state"], db["cpus"], db["pending"]["reason"]) == ("backoff", "1,9", "cpu")


def test_a_task_whose_resize_waits_does_not_run_again():
    job = workload("job", dedicated(2), task=True)
    state, _ = transitions.apply(running(job), [replace(job, request=dedicated(99))])
    assert shown(transitions.ended(state, "job.0", Exit(0)), "job.0")["state"] == "succeeded"


def test_two_updates_cannot_count_on_the_same_room():
    state = running(workload("a", dedicated(2)), workload("b", dedicated(2)))
    state, _ = transitions.apply(
        state, [workload(n, dedicated(8), launch=NEW_COMMAND) for n in "ab"]
    )
    assert [each.ending for each in state.instances.values()] == [StopReason.UPDATE, None]


def test_one_that_shrinks_makes_room_for_one_that_grows_in_the_same_file():
    state = running(workload("a", dedicated(2)), workload("b", dedicated(12)))
    state, _ = transitions.apply(state, [workload("a", dedicated(12)), workload("b", dedicated(2))])
    assert [len(state.node_state.allocations[name].cpus) for name in ("a.0", "b.0")] == [12, 2]
    assert not state.refusals


def test_a_new_class_takes_a_restart():
    state, _ = transitions.apply(running(workload("db", request())), [workload("db", dedicated(2))])
    assert shown(state, "db.0")["stopping"]
    state = transitions.ended(state, "db.0", Exit(143))
    assert (shown(state, "db.0")["pool"], shown(state, "db.0")["state"]) == (
        "dedicated",
        "starting",
    )


@pytest.mark.parametrize(
    ("task", "how", "phase"),
    [
        (True, Exit(0), Phase.SUCCEEDED),
        (True, Exit(1), Phase.FAILED),
        (True, Exit(None), Phase.LOST),
        (True, Exit(None, ran=False), Phase.STARTING),
        (False, Exit(0), Phase.BACKOFF),
        (False, Exit(None), Phase.BACKOFF),
    ],
)
def test_what_follows_an_exit(task, how, phase):
    state = transitions.ended(running(workload("w", dedicated(2), task=task)), "w.0", how)
    assert state.instances["w.0"].phase is phase
    assert ("w.0" in state.node_state.allocations) == (phase in (Phase.STARTING, Phase.BACKOFF))


def test_back_off_doubles_to_a_minute_and_starts_anew_after_a_long_run():
    instance, pauses = running(workload("w", request())).instances["w.0"], []
    for seconds in [0] * 10 + [60]:
        instance = instance.ended(Exit(1, seconds))
        pauses.append(instance.backoff_seconds)
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60, 0.25]


def test_run_does_not_wait_for_a_cpu():
    state = running(workload("db", dedicated(14)))
    with pytest.raises(CorelotError, match="no room"):
        attachment.attach(state, workload("job", request("reclaimed")), ProcessId(9, 9))


def test_an_unknown_name_stops_nothing():
    with pytest.raises(InputError, match="did you mean 'web'"):
        transitions.stop(running(workload("web", request())), ["web", "wbe"])


def test_hotplug_does_not_move_the_default_reservation_onto_exclusive_cpus():
    state = running(workload("db", dedicated(2)))
    state = transitions.with_topology(state, without(even(), cpus("0,8")), state.settings)
    assert shown(state, "db.0")["cpus"] == "1,9"


def after_restart(state, boot, topology):
    stored = Stored(
        header_of(state), None, dict(state.instances), dict(state.node_state.allocations)
    )
    return recover(stored, AgentSettings(), topology, node="n", boot=boot)


def test_a_restart_admits_nothing_a_second_time():
    state = running(workload("db", dedicated(8, whole_cores=True)), topology=even(1, 7))
    after = after_restart(state, state.boot, even(1, 7))
    assert (after.instances, after.node_state.allocations) == (
        state.instances,
        state.node_state.allocations,
    )


def test_after_a_reboot_services_start_where_they_were_and_no_pid_is_believed():
    state = running(
        workload("job", request(), task=True),
        workload("db", dedicated(2)),
        workload("wide", dedicated(8, numa="bind")),
    )
    state = attachment.attach(state, workload("shell", request()), ProcessId(9, 9))
    after = after_restart(state, "another boot", without(even(), cpus("15")))
    phases = {name: instance.phase for name, instance in after.instances.items()}
    assert phases == {"job.0": Phase.LOST, "db.0": Phase.STARTING, "wide.0": Phase.QUEUED}
    assert after.node_state.allocations == {"db.0": state.node_state.allocations["db.0"]}
    assert not after.resource_specs()


def test_work_that_has_no_cpu_to_start_on_does_not_count_as_starting():
    state = running(workload("db", dedicated(14)))
    state, _ = transitions.apply(state, [workload("batch", request("reclaimed"))])
    state = transitions.admit_queued(state)
    assert (state.instances["batch.0"].phase, state.node_info().starting) == (Phase.STARTING, 0)
    state = transitions.ended(transitions.stop(state, ["db"])[0], "db.0", Exit(0))
    assert state.node_info().starting == 1


def memory_of(state):
    """Return the policy of a new process, the nodes of its cpuset, and those that are shown."""
    nodes = state.resource_specs()["db.0"].numa_nodes
    return state.memory_policy("db.0"), str(nodes), shown(state, "db.0")["numa"]


def on_node_1(**more):
    return workload("db", dedicated(2, explicit=explicit(numa_nodes="1"), **more))


BOUND, SPILLING = ("bind:1", "1", "1"), ("preferred:1", "0-1", "1")


@pytest.mark.parametrize(
    ("more", "wanted"),
    [({}, SPILLING), ({"memory": 1}, BOUND), ({"memory_policy": MemoryPolicy.BIND}, BOUND)],
)
def test_bound_work_that_states_no_memory_only_prefers_its_nodes(more, wanted):
    assert memory_of(running(on_node_1(**more))) == wanted


@pytest.mark.parametrize("cause", ["an earlier version", "an update"])
def test_a_process_that_was_started_bound_stays_so_until_it_restarts(cause):
    if cause == "an update":
        state, _ = transitions.apply(running(on_node_1(memory=1)), [on_node_1()])
    else:
        state = running(on_node_1())
        stored = encode(state.node_state.allocations["db.0"]).replace(',"spills":true', "")
        state = replace(
            state, node_state=state.node_state.with_allocation("db.0", decode(stored, Allocation))
        )
    state = after_restart(state, state.boot, even())
    assert (memory_of(state), state.instances["db.0"].ending) == (BOUND, None)
    state = transitions.ended(state, "db.0", Exit(1))
    state = state.with_instance(state.instances["db.0"].started(ProcessId(9, 9)))
    assert memory_of(state) == SPILLING
