"""Job Objects, against the stand-in for kernel32."""

import asyncio
import sys

import pytest
from msgspec.structs import replace

from corelot.advise.usage import Usage
from corelot.host.enforcer import AGENT, EnforceResult, ResourceSpec
from corelot.host.environment import tree_mark
from corelot.host.windows import platform, security
from corelot.host.windows.job.job_object import Job, object_name
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError
from corelot.model.quantity import GIB, MIB
from corelot.model.workload import Launch, Limits, Qos, Request
from tests.support.windows_machines import affinities

FULL = 2**64 - 1


def change(windows, **changes):
    for name, fields in changes.items():
        windows.wanted[name] = replace(windows.wanted[name], **fields)
    outcome = windows.enforcer.converge(windows.wanted)
    assert not outcome.problems
    return outcome.changed


def on(cpus):
    return {"cpus": CpuSet.parse(cpus)}


def thread_masks(process):
    return [thread.masks for thread in process.threads.values()]


@pytest.mark.parametrize(
    ("layout", "cpus", "masks"),
    [
        ("2 x 48", "46-47,64-66", {0: 3 << 46, 1: 7}),
        ("2 x 35", "34,98", {0: 1 << 34, 1: 1 << 34}),
        ("one node of 128", "0-127", {0: FULL, 1: FULL}),
        ("64 + 16 + 16 + 64", "80-95,191", {1: 0xFFFF0000, 2: 1 << 63}),
    ],
)
def test_a_command_starts_in_a_job_with_exactly_its_cpus(windows, cpus, masks):
    assert windows.run("a", cpus).job.masks == masks
    assert (windows.enforcer.method, windows.enforcer.warnings) == ("jobs", [])
    windows.writes.clear()
    assert windows.enforcer.converge(windows.wanted) == EnforceResult()
    assert windows.writes == []


def test_a_cpu_leaves_one_job_before_it_joins_another(windows):
    grows, shrinks = windows.run("a", "0-1").job, windows.run("b", "2-3,64").job
    windows.writes.clear()
    assert change(windows, a=on("0-2"), b=on("3,64-65")) == {"a", "b"}
    steps = (shrinks, {0: 8, 1: 1}), (grows, {0: 7}), (shrinks, {0: 8, 1: 3})
    assert windows.writes == [(job, 14, affinities(masks)) for job, masks in steps]


def test_drift_is_repaired(windows):
    job = windows.run("a", "64").job
    job.masks = {0: 1}
    assert windows.enforcer.converge(windows.wanted) == EnforceResult(changed={"a"})
    assert job.masks == {1: 1}


@pytest.mark.parametrize(("millicores", "rate"), [(94_000, 9791), (1, 1), (500_000, 10_000)])
def test_a_cpu_limit_is_a_share_of_all_groups(windows, millicores, rate):
    job = windows.run("a", "0-47", limits=Limits(millicores=millicores)).job
    assert job.rate == rate
    change(windows, a={"limits": Limits()})
    assert job.rate is None


def test_a_memory_limit_changes_and_the_job_stays_pinned(windows):
    job = windows.run("a", "64", limits=Limits(memory=GIB + 1)).job
    assert (job.memory, change(windows)) == (GIB, set())
    change(windows, a={"limits": Limits(memory=8 * GIB)})
    assert (job.memory, job.masks) == (8 * GIB, {1: 1})


def test_a_limit_that_is_refused_leaves_the_job_on_its_new_cpus(windows):
    job = windows.run("a", "0").job
    windows.refused = {15}
    limits = Limits(millicores=500, memory=GIB)
    outcome = windows.enforcer.converge(
        {"a": replace(windows.wanted["a"], limits=limits, **on("1"))}
    )
    assert "error 87" in outcome.problems["a"]
    assert (job.memory, job.masks) == (GIB, {0: 2})


@pytest.mark.parametrize("privileged", [True, False])
def test_reclaimed_work_is_idle_as_a_job_or_else_by_process(windows, privileged):
    windows.privileged = privileged
    command = windows.run("a", "0", idle=True, request=Request(qos=Qos.RECLAIMED))
    late = windows.new_process(command.job)
    change(windows)
    assert command.priority == 0x40
    assert (command.job.priority, late.priority) == ((0x40, 0x20) if privileged else (None, 0x40))


def test_bound_work_prefers_its_roomiest_node(windows):
    windows.free[1] += GIB
    assert windows.run("a", "0", "bind:0").node == 0
    assert windows.run("b", "1,64", "preferred:0-1").node == 1
    assert windows.run("c", "2").node is None


def test_a_command_starts_even_if_its_preferred_node_is_refused(windows):
    windows.refused = {"preferred node"}
    command = windows.run("a", "64", "bind:1")
    assert (command.node, command.job.masks) == (None, {1: 1})


@pytest.mark.parametrize("asked", ["build", "build.bat"])
def test_a_path_finds_the_batch_file_beside_a_shell_script(windows, tmp_path, asked):
    for name in ("build", "build.bat"):
        (tmp_path / name).touch()
    command = windows.run("a", "0", launch=Launch(command=(str(tmp_path / asked),)))
    assert command.line == str(tmp_path / "build.bat")


def test_the_command_gets_its_arguments_and_one_of_each_variable(windows):
    launch = Launch(command=(sys.executable, "on $(CORELOT_CPUS)", "$(PATH)"), env={"Path": "é"})
    command = windows.run("a", "64-65", launch=launch)
    assert command.line.endswith(' "on 64-65" é')
    assert command.variables[0] == "CORELOT_CPUS=64-65"
    assert [each for each in command.variables if not each.startswith("CORELOT")] == ["Path=é"]


def test_the_meter_reads_the_jobs_accounting(windows):
    command = windows.run("a", "0-3")
    command.memory, windows.new_process(command.job).memory = 3 * MIB, 4 * MIB
    meter = windows.enforcer.meter("a")
    assert meter.read(10.0) is None
    command.job.user_time, command.job.kernel_time = 4 * 10**7, 10**7
    assert meter.read(12.0) == Usage(cpu=2.5, memory=7 * MIB)


def test_a_large_tree_is_stopped_whole_and_no_handle_is_left(windows):
    job = windows.run("a", "0").job
    for _ in range(300):
        windows.new_process(job)
    assert len(windows.enforcer.members("a")) == 302
    windows.enforcer.kill("a")
    assert windows.enforcer.members("a") == []
    windows.enforcer.release("a")
    assert windows.caller.handles == {}
    assert windows.named(job.name) is None


@pytest.mark.parametrize("killed", [None, "keeper", "command"])
def test_a_new_agent_finds_the_job_while_one_holder_lives(windows, killed):
    command = windows.run("a", "0-1", limits=Limits(millicores=1000))
    windows.new_process(command.job)
    if killed:
        windows.end(command.shim if killed == "keeper" else command)
    windows.start_agent()
    assert change(windows) == set()
    change(windows, a=on("64"))
    assert command.job.masks == {1: 1}


def test_what_an_elevated_agent_makes_is_closed_to_programs_that_are_not(windows):
    windows.elevated = True
    shim = windows.run("a", "64").shim
    assert windows._descriptor_in(security.only_for_us()).endswith("S:(ML;;NW;;;S-1-16-12288)")
    agent, windows.elevated = windows.caller, False
    windows.caller = windows.new_process()
    assert platform.identify(agent.pid) == agent.identity
    with pytest.raises(OSError, match="error 5"):
        Job.open(tree_mark(shim.identity))


def test_without_its_state_an_agent_finds_what_runs_and_believes_no_lesser_program(windows):
    windows.elevated = True
    kept, ended = windows.run("a.0", "0").shim, windows.run("b.0", "1").shim
    windows.end(ended)
    agent, windows.elevated = windows.caller, False
    windows.caller = windows.new_process()
    windows.CreateEventW(None, True, False, f"Global\\corelot-shim-{tree_mark(kept.identity)}-c.0")
    windows.caller, windows.elevated, windows.wanted = agent, True, {}
    assert windows.start_agent().unknown() == {"a.0": kept.identity}


def test_a_scheduled_tasks_low_priorities_reach_only_reclaimed_work(windows):
    windows.inherited = {33: 1, 39: 3}
    assert windows.run("a", "0").disk_and_memory == {33: 2, 39: 5}
    batch = windows.run("b", "0", request=Request(qos=Qos.RECLAIMED))
    assert batch.disk_and_memory == {33: 1, 39: 2}


@pytest.mark.parametrize(("module", "keys"), [("jvm.dll", "INT"), ("python3.dll", "TERM")])
def test_java_is_asked_to_stop_with_the_keys_that_it_takes_for_that(windows, module, keys):
    command = windows.run("a", "0")
    command.modules = "ntdll.dll", module
    names = {each: object_name(tree_mark(command.shim.identity), each) for each in ("INT", "TERM")}
    for name in names.values():
        windows.CreateEventW(None, False, False, name)
    platform.watch(command.shim.identity).ask_to_stop("TERM", windows.enforcer.members("a"))
    assert [each for each, name in names.items() if windows.named(name).is_set] == [keys]


@pytest.mark.parametrize("noticed", [True, False])
def test_what_a_command_left_behind_is_given_the_name_to_hold(windows, noticed):
    command = windows.run("a", "0")
    orphan = windows.new_process(command.job)
    windows.end(command)
    windows.end(command.shim)
    if noticed:
        windows.enforcer.members("a")
    assert windows.start_agent().members("a") == [orphan.pid] * noticed
    assert (orphan.alive, command.job.masks) == (True, {0: 1})


def test_a_reused_pid_is_left_alone(windows):
    keeper = windows.run("a", "0").shim
    keeper.started += 1
    assert keeper.pid not in windows.start_agent().members("a")
    windows.enforcer.kill("a")
    assert keeper.alive


def test_a_job_that_someone_else_made_is_not_used(windows):
    enforcer, keeper = windows.start_agent(), windows.new_process().identity
    Job.create(tree_mark(keeper))
    wanted = ResourceSpec(process=keeper, cpus=CpuSet(1), numa_nodes=EMPTY)
    with pytest.raises(CorelotError, match=r"cannot confine process .*error 183"):
        asyncio.run(enforcer.enter("a", wanted))


def test_one_resume_ends_a_pause_however_often_it_was_checked_or_adopted(windows):
    command = windows.run("a", "0", idle=True)
    assert change(windows, a={"paused": True, "cpus": EMPTY}) == {"a"}
    assert change(windows) == set()
    windows.start_agent()
    change(windows)
    assert (command.suspensions, command.job.masks) == (1, {0: 1})
    change(windows, a={"paused": False, **on("1")})
    assert (command.suspensions, command.job.masks) == (0, {0: 2})


@pytest.mark.parametrize("refused", [14, "several groups"])
def test_without_job_affinity_threads_are_dealt_out_over_the_groups(windows, refused):
    windows.refused = {refused}
    job = windows.run("a", "0-1,64").job
    assert windows.enforcer.method == "affinity"
    assert "process and thread affinity" in windows.enforcer.warnings[0]
    process = windows.new_process(job, threads=4)
    change(windows, a=on("64-65"))
    assert thread_masks(process) == [{1: 3}] * 4
    change(windows, a=on("2,64-65"))
    assert thread_masks(process) == [{0: 4}, {1: 3}] * 2
    assert change(windows) == set()
    windows.new_process(job)
    assert windows.enforcer.converge(windows.wanted) == EnforceResult(changed={"a"}, routine={"a"})


def test_the_agent_pins_itself_without_a_job_that_its_workloads_would_inherit(windows):
    enforcer, agent = windows.start_agent(), windows.caller
    asyncio.run(
        enforcer.enter(AGENT, ResourceSpec(process=agent.identity, **on("0"), numa_nodes=EMPTY))
    )
    assert (thread_masks(agent), agent.job) == ([{0: 1}], None)
