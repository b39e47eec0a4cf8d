from dataclasses import replace
from unittest.mock import Mock

import pytest
from msgspec import structs

from corelot.advise.interference.harm import Reading, Signal
from corelot.advise.interference.throttle import FLOOR, Restriction
from corelot.advise.interference.trial import Cause, Limit, Suspect
from corelot.advise.usage import Usage
from corelot.agent.api import why
from corelot.agent.features.interference import InterferenceFeature
from corelot.agent.latency import job_throttler
from corelot.agent.latency.watched_service import WatchedService
from tests.support.clusters import workload
from tests.support.machines import cpus, dedicated, even, request
from tests.support.simulation import Simulation

WRITER, HOG = Suspect("job.0", Limit.DISK), Suspect("job.0", Limit.CPU)


@pytest.fixture
def agent():
    machine = replace(even(2, 2), llcs=(cpus("0-1,4-5"), cpus("2-3,6-7")))
    db = workload("db", dedicated(2, lend=True))
    made = Mock(state=Simulation(machine, db, workload("job", request("reclaimed"))).state)
    made.state = structs.replace(made.state, runs_trials=True)
    made.commit = lambda new: setattr(made, "state", new)
    made.enforcer.cgroup_folders.return_value = {}
    made.clock = made.enforcer.meter().cpu_clock.return_value = Mock(return_value=0.0)
    made.resctrl = Mock(least_share=None)
    made.throttler = job_throttler.JobThrottler(made, Mock(), made.resctrl)
    return made


def restrict(agent, suspect, share, rate, *, wait=0.0, is_separated=False):
    cause = Cause(suspect, Signal.LATENCY, Reading(1, cpu_stall=wait), Reading(1), pairs=10)
    agent.throttler.apply([("db.0", Restriction(cause, share, rate, is_separated))], {}, ())
    return agent.state.resource_specs()["job.0"]


def test_a_job_leaves_the_cores_of_a_service_that_waits_and_otherwise_its_caches(agent):
    db, machine = agent.state.cpus_of("db.0"), agent.state.topology
    [other_cache] = (each for each in machine.llcs if each.isdisjoint(db))
    assert restrict(agent, HOG, 1, None, wait=0.2, is_separated=True).cpus == machine.cpus - db
    assert restrict(agent, HOG, 1, None, is_separated=True).cpus == other_cache
    assert restrict(agent, HOG, 1, None).cpus == machine.cpus


@pytest.mark.parametrize(
    ("least", "share", "bandwidth", "millicores"),
    [(None, 0.5, {}, 2000), (0.1, 0.5, {"job.0": 0.5}, None), (0.1, 0.05, {"job.0": 0.1}, 2000)],
)
def test_a_quota_does_what_a_limit_on_bandwidth_cannot(agent, least, share, bandwidth, millicores):
    agent.resctrl.least_share = least
    assert restrict(agent, HOG, share, 4 * share).limits.millicores == millicores
    agent.resctrl.throttle.assert_called_with(bandwidth)
    assert restrict(agent, HOG, FLOOR, 0.02).limits.millicores == 20


def test_a_job_that_is_throttled_and_paused_is_one_cause_but_two_events(agent):
    service, feature = WatchedService(None), InterferenceFeature(Mock(), "", Mock(), observe=False)
    feature._controller, feature._throttler = agent, agent.throttler
    feature._services = {"db.0": service}
    for suspect in (WRITER, Suspect("job.0", Limit.PAUSE)):
        cause = Cause(suspect, Signal.STALLS, Reading(1, disk_stall=0.5), Reading(1), pairs=10)
        service.monitor.throttles.add([cause], {WRITER: 1 << 30})
    feature._record_throttles()
    actions = {each.message.partition(";")[0] for each in agent.record.call_args.args[0]}
    assert actions == {"throttled to 2.0 MiB/s", "paused in turns"}
    [shown] = why._proven(service.monitor, agent.throttler)
    assert shown["action"] == "paused in turns"


@pytest.fixture
def written(agent, monkeypatch):
    """The bytes of a job on cgroup v1 that has just dirtied a gigabyte in a second of CPU time."""
    monkeypatch.setattr(job_throttler, "disk_bytes", total := Mock())
    monkeypatch.setattr(job_throttler, "unwritten_bytes", lambda _: 10**9)
    for total.return_value in (0, 10**9):
        used = agent.throttler.measure({"job.0": Usage(1)}, 1, disks=True, held=())
    assert used[WRITER] == 1e9
    return total


def test_a_buffered_writers_quota_falls_with_what_a_byte_costs(agent, written):
    agent.clock.return_value = 0.02
    written.return_value += 4 * 10**7
    assert restrict(agent, WRITER, 0.02, 2e7).limits.millicores == 10


def test_buffered_writes_on_version_1_are_held_to_their_rate_by_a_quota(agent, written):
    assert restrict(agent, WRITER, 0.02, 2e7).limits.millicores == 20
    written.return_value += 10**8
    assert restrict(agent, WRITER, 0.02, 2e7).limits.millicores == 1
    assert agent.throttler.has_write_quotas
    assert restrict(agent, WRITER, 1, None).limits.millicores is None
    assert not agent.throttler.has_write_quotas


@pytest.mark.parametrize(
    ("harm", "tried", "limited"),
    [
        (Reading(1, disk_stall=0.5), [WRITER, HOG], WRITER),
        (Reading(1, disk_stall=0.5), [HOG], HOG),
        (Reading(1, cpu_stall=0.5), [WRITER, HOG], HOG),
    ],
)
def test_a_buffered_writer_that_harms_the_disk_is_limited_in_bytes(
    agent, written, harm, tried, limited
):
    cause = Cause(HOG, Signal.STALLS, harm, Reading(1), pairs=10)
    assert agent.throttler.blame_buffered_writes(cause, tried).suspect == limited
