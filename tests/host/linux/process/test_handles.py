import asyncio
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from corelot.host.enforcer import ProcessId
from corelot.host.environment import own_variables
from corelot.host.launcher import Folders
from corelot.host.linux import procfs
from corelot.host.linux.process.handles import ProcessHandle
from corelot.host.linux.process.launcher import Launcher
from corelot.model.workload import Launch, Workload

BINARY = Path("/bin/true").read_bytes()


@pytest.mark.parametrize("opened", [True, False])
def test_a_gate_runs_the_command_or_leaves_a_note(tmp_path, opened):
    launcher, ran = Launcher(Folders(*[tmp_path] * 3, tmp_path / "own.log")), tmp_path / "ran"
    workload = Workload(name="w", launch=Launch(command=("sh", "-c", f": >{ran}; exit 3")))

    async def start():
        looking_after = asyncio.create_task(launcher.run())
        with closing(await launcher.start_held("w.0", ())) as gate:
            process = gate.handle.process
            order = launcher.prepare(workload, {}, own_variables("w.0", "", "", process))
            assert not opened or await gate.open(order) == ""
        with closing(ProcessHandle(process)) as watch:
            await watch.ended()
        await launcher.flush("w.0")
        launcher.close()
        looking_after.cancel()
        return process

    process = asyncio.run(start())
    assert (ran.exists(), launcher.exit_records.never_ran(process)) == (opened, not opened)
    assert launcher.exit_records.exit_status(process) == 3 * opened


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        (b"#!/bin/sh\n", 0o755, ""),
        (b"#! /usr/bin/env  sh\n", 0o755, ""),
        (b"#!/usr/bin/env -S sh -e\n", 0o755, ""),
        (b"#!/bin/sh\n", 0o644, "Permission denied"),
        (b"#!/bin/sh\r\n", 0o755, r"its interpreter '/bin/sh\r': No such file or directory"),
        (b"#!/usr/bin/env absent\n", 0o755, "its interpreter 'absent': No such file or directory"),
        (b"#!/usr/bin/env -S no -u\n", 0o755, "its interpreter 'no': No such file or directory"),
        (b"echo no first line\n", 0o755, "Exec format error"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, "Exec format error"),
        (BINARY, 0o755, ""),
        (BINARY[:18] + b"\x02\x02" + BINARY[20:], 0o755, "Exec format error"),
        (BINARY[:70], 0o755, "Exec format error"),
        (BINARY.replace(b"/ld-", b"/no-", 1), 0o755, "its interpreter '/"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_check_finds_what_exec_would_refuse_and_runs_nothing(tmp_path, text, mode, cause):
    (tmp_path / "script").write_bytes(text + b": >ran\n")
    (tmp_path / "script").chmod(mode)
    launcher = Launcher(Folders(*[tmp_path] * 4))
    workload = Workload(name="w", launch=Launch(command=("./script",), cwd=str(tmp_path)))
    order = launcher.prepare(workload, {}, own_variables("w.0", "", "", ProcessId(1, 1)))
    problem = launcher.check(order)
    assert problem.startswith(f"cannot run './script': {cause}") if cause else not problem
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("status", [0, 3])
def test_the_status_of_an_adopted_process_is_read_while_it_is_a_zombie(status):
    with (
        subprocess.Popen(["sh", "-c", f"exit {status}"]) as child,
        closing(ProcessHandle(procfs.identify(child.pid))) as watch,
    ):
        asyncio.run(watch.ended())
        assert watch.exit_status() == status


def test_a_stranger_with_the_same_pid_is_neither_followed_nor_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        earlier = ProcessId(stranger.pid, procfs.identify(stranger.pid).started - 1)
        with closing(ProcessHandle(earlier)) as watch:
            watch.signal(9)
            asyncio.run(watch.ended())
            assert watch.exit_status() is None
    assert stranger.returncode == 0
