"""End all the processes of an instance, and say what ended it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from corelot.agent.controller import Controller
from corelot.agent.state.instance import Instance
from corelot.host.launcher import ProcessHandle
from corelot.host.platform import platform
from corelot.model.backoff import Backoff
from corelot.model.errors import explain
from corelot.model.workload import WorkloadType

_KILLED = 137
_POLL = Backoff(0.005, 0.25)
_LAST_OUTPUT_SECONDS = 0.1  # For the rest of a pipeline, which ends when its input does.


async def count_left_behind(controller: Controller, name: str) -> int:
    """Return how many processes run on after the main one has ended."""
    await _within(_LAST_OUTPUT_SECONDS, until_empty(controller, name))
    return len(controller.enforcer.members(name))


async def signal_and_wait(
    controller: Controller, name: str, handle: ProcessHandle, stop_signal: str, timeout: float
) -> bool:
    """Tell whether all ended in time. What they start to clean up with gets no signal.

    In `server | tee log`, the server would die of SIGPIPE if tee ended first. So the reader of a
    pipeline gets the signal, and the whole timeout, once its writers have gone.
    """

    def living(pids: Iterable[int]) -> set[int]:
        return set(pids).intersection(controller.enforcer.members(name))

    async def until_gone(pids: set[int]) -> None:
        await _poll(lambda: not living(pids))

    async def until_all_are_gone() -> None:
        await handle.ended()
        await until_empty(controller, name)

    main, members = [handle.process.pid] * handle.alive, controller.enforcer.members(name)
    readers = {pid: ws for pid, ws in platform.pipe_readers(members).items() if pid not in main}
    handle.ask_to_stop(
        stop_signal, [p for p in dict.fromkeys([*main, *members]) if p not in readers]
    )
    in_time = True
    while readers:
        # After one timeout all are due, or a long pipeline would take one for each process.
        due = {p for p, ws in readers.items() if in_time and ws.isdisjoint(readers)} or set(readers)
        writers = {writer for pid in due for writer in readers.pop(pid)} - due - readers.keys()
        if in_time and not await _within(timeout, until_gone(writers)):
            in_time = False
            handle.ask_to_stop("KILL", living(writers))
        await _within(_LAST_OUTPUT_SECONDS, until_gone(due))
        handle.ask_to_stop(stop_signal, living(due))
    return await _within(timeout, until_all_are_gone()) and in_time


async def until_empty(controller: Controller, name: str) -> None:
    await _poll(lambda: not controller.enforcer.members(name))


async def kill_and_release(controller: Controller, name: str) -> None:
    def is_released() -> bool:
        try:
            if controller.enforcer.members(name):
                controller.enforcer.kill(name)
                return False
            controller.enforcer.release(name)
        except OSError as error:
            controller.problems.set(name, f"cannot clear it away: {explain(error)}")
            return False
        return True

    await _poll(is_released)


def exit_cause(
    instance: Instance, status: int | None, left_behind: int, timed_out: bool, oom_kills: int
) -> str:
    """Return what the exit status does not tell, to follow "it"."""
    workload = instance.workload
    if instance.ending and timed_out:
        end = "lost its power" if workload.type is WorkloadType.VM else "was killed"
        return f"did not stop within its stop_timeout of {workload.stop_timeout:g} s, and {end}"
    if oom_kills and status and not instance.ending:
        if status == _KILLED:
            return "ran out of memory, and was killed by the OOM killer"
        return f"exited with status {status}, after the OOM killer had killed one of its processes"
    if left_behind and status == 0:
        return (
            "went into the background, so what it left behind was stopped; "
            "make it stay in the foreground"
        )
    return ""


async def _within(seconds: float, wait: Awaitable[None]) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wait
            return True
    return False


async def _poll(done: Callable[[], bool]) -> None:
    delays = _POLL.delays()
    while not done():
        await asyncio.sleep(next(delays))
