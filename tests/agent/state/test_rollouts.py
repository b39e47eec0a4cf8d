"""Replicas restart in turn, and a change that fails is undone."""

import json

import pytest
from msgspec.structs import replace

from corelot.agent.api.dry_run import dry_run_document
from corelot.agent.state import events, rollouts, transitions
from corelot.agent.state.instance import Exit, Phase, StopReason
from corelot.formats.config.workloads import read_workload
from corelot.formats.text.json_tree import parse_json_value
from corelot.host.enforcer import ProcessId
from corelot.model.errors import InputError
from tests.support.agents import running

WEB = ["web.0", "web.1", "web.2"]


def workload(name="web", version="1", **keys):
    keys = {"replicas": 3 if name == "web" else 1, "command": ["server", version], **keys}
    return read_workload(parse_json_value(json.dumps({"name": name, **keys})))


def stopping(state):
    return [name for name, each in state.instances.items() if each.ending]


def versions(state):
    return "".join(each.wanted.launch.command[1] for each in state.instances.values())


def started(state, name):
    if state.instances[name].process:
        state = transitions.ended(state, name, Exit(143))
    pid = max(each.process.pid for each in state.instances.values() if each.process) + 100
    return state.with_instance(state.instances[name].started(ProcessId(pid, 1)).running())


def replaced(state, name):
    assert stopping(state) == [name]
    state = started(state, name)
    assert stopping(state) == []
    return transitions.ready(state, name)


def test_each_replica_waits_until_the_last_is_ready():
    before = running(workload())
    state, changes = transitions.apply(before, [workload(version="2")])
    for name in WEB:
        state = replaced(state, name)
    assert versions(state) == "222"
    assert rollouts.outcomes(before, state, changes) == dict.fromkeys(WEB, "restarted")
    assert not any(each.previous or each.update for each in state.instances.values())


def test_a_failure_takes_back_the_updated_replicas_and_spares_the_rest():
    before = running(workload())
    state, changes = transitions.apply(before, [workload(version="2")])
    state = transitions.ended(started(replaced(state, "web.0"), "web.1"), "web.1", Exit(3))
    assert (versions(state), stopping(state)) == ("111", [])
    state = replaced(transitions.ready(started(state, "web.1"), "web.1"), "web.0")
    assert list(rollouts.outcomes(before, state, changes).values()) == [
        "rolled_back",
        "rolled_back",
        "unchanged",
    ]
    assert state.instances["web.2"].rollout_error == "web.1 exited with status 3"
    again, _ = transitions.apply(state, [workload()])
    assert not any(each.rollout_error for each in again.instances.values())


def test_a_new_replica_is_tried_first_and_removed_if_it_fails():
    before = running(workload())
    state, changes = transitions.apply(before, [workload(version="2", replicas=4)])
    state = started(transitions.admit_queued(state), "web.3")
    assert stopping(state) == []
    state = transitions.ended(state, "web.3", Exit(1))
    assert (list(state.instances), versions(state)) == (WEB, "111")
    assert rollouts.outcomes(before, state, changes)["web.3"] == "rolled_back"


def test_a_new_replica_without_room_holds_up_nobody():
    state, _ = transitions.apply(
        running(workload()), [workload(version="2"), workload(replicas=[3], cpu=999)]
    )
    assert stopping(transitions.admit_queued(state)) == ["web.0"]


def test_a_replica_that_exits_after_it_was_ready_still_fails_the_rollout():
    wanted = [workload(version="2")]
    state, _ = transitions.apply(running(workload()), wanted)
    state = transitions.ended(replaced(state, "web.0"), "web.0", Exit(3))
    assert (versions(state), rollouts.without_rejected(state, wanted)) == ("111", [])


def test_a_rollback_that_fails_too_starts_no_other():
    state, _ = transitions.apply(running(workload()), [workload(version="2")])
    for _ in range(2):
        state = transitions.ended(started(state, "web.0"), "web.0", Exit(1))
    assert (versions(state), state.instances["web.0"].phase) == ("111", Phase.BACKOFF)


def test_a_newer_change_goes_back_to_the_last_that_worked_everywhere():
    state, _ = transitions.apply(running(workload()), [workload(version="2")])
    state, _ = transitions.apply(started(state, "web.0"), [workload(version="3")])
    state = transitions.not_ready(started(state, "web.0"), "web.0", "did not answer")
    assert (versions(state), stopping(state)) == ("111", ["web.0"])


def test_a_gang_restarts_together():
    state, _ = transitions.apply(running(workload(gang=True)), [workload(version="2", gang=True)])
    assert stopping(state) == WEB


def test_restart_takes_turns_and_ends_at_a_failure():
    state, _ = transitions.restart(running(workload()), ["web"])
    state = transitions.ended(started(replaced(state, "web.0"), "web.1"), "web.1", Exit(1))
    assert (stopping(state), state.instances["web.2"].update) == ([], None)


def test_what_corelot_did_not_start_is_not_restarted():
    state = running(read_workload({"name": "db", "unit": "postgresql"}))
    with pytest.raises(InputError, match=r"systemctl restart postgresql\.service"):
        transitions.restart(state, ["db"])


def test_a_resize_that_does_not_fit_is_pending():
    before = running(workload("db", cpu=1))
    state, changes = transitions.apply(before, [workload("db", cpu=1000)])
    assert rollouts.outcomes(before, state, changes) == {"db.0": "pending"}


def test_a_task_is_tried_again_after_a_failure_or_a_timeout():
    state = running(workload("job", type="task", retries=1), workload("other"))
    state = transitions.timed_out(state, "job.0")
    assert state.instances["job.0"].ending is StopReason.TIMEOUT
    state = transitions.ended(state, "job.0", Exit(0))
    assert state.instances["job.0"].phase is Phase.BACKOFF
    state = transitions.ended(started(state, "job.0"), "job.0", Exit(2))
    assert (state.instances["job.0"].phase, "job.0" in state.allocations) == (Phase.FAILED, False)


def test_prune_spares_the_work_of_run():
    state = running(workload(), workload("old"), workload("shell"))
    state = state.with_instance(replace(state.instances["shell.0"], attached=True))
    state, changes = transitions.apply(state, [workload()], prune=True)
    assert (stopping(state), changes["old.0"]) == (["old.0"], "removed")


def test_a_dry_run_names_all_that_would_happen():
    db, batch = {"qos": "dedicated", "cpu": 2}, {"qos": "reclaimed", "resources": {}}
    before = running(
        workload(),
        workload("db", **db),
        workload("old"),
        workload("cache"),
        workload("batch", **batch),
    )
    wanted = [
        workload(version="2"),
        workload("db", **db | {"cpu": 4}),
        workload("cache"),
        workload("batch", **batch),
        workload("new"),
        workload("huge", cpu=1000),
    ]
    applied, changes = transitions.apply(before, wanted, prune=True)
    document = dry_run_document(before, applied, changes, {})
    assert {each["instance"]: each["action"] for each in document["actions"]} == {
        **dict.fromkeys(WEB, "restart"),
        "db.0": "resize",
        "cache.0": "move",
        "batch.0": "move",
        "new.0": "start",
        "huge.0": "queue",
        "old.0": "stop",
    }


def test_events_name_the_keys_that_changed_and_never_their_values():
    before = running(workload("db", qos="dedicated", cpu=2), workload("app"))
    wanted = [workload("db", qos="dedicated", cpu=4), workload("app", env={"KEY": "secret"})]
    found = list(events.between(before, transitions.apply(before, wanted)[0]))
    assert {(each.instance, each.kind) for each in found} == {
        *(("db.0", kind) for kind in ("apply", "resize", "move")),
        *(("app.0", kind) for kind in ("apply", "restart", "move")),
    }
    assert "env" in str(found)
    assert "secret" not in str(found)
