"""Each role on real sockets in this process, with its waits cut short."""

import asyncio
import logging
import shutil
import socket
import stat
import tempfile
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

import pytest
from msgspec.structs import replace

from corelot.agent.katalyst import checkpoint as holdings, messages as m, rpc
from corelot.agent.katalyst.advisor_service import AdvisorService
from corelot.agent.katalyst.advisor_session import AdvisorSession
from corelot.agent.katalyst.codec import decode
from corelot.agent.katalyst.constants import Timing
from corelot.agent.katalyst.listener import Listener
from corelot.agent.katalyst.plugin import KatalystPlugin
from corelot.agent.katalyst.rpc import CallError, RpcClient
from corelot.agent.state import reclaim, transitions
from corelot.model.backoff import Backoff
from corelot.model.errors import CorelotError
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.katalyst import ScriptedAdvisor, pod, pool, reported, response, sizes
from tests.support.live import PATIENCE
from tests.support.machines import dedicated, even, request

NEVER = 600
# So whatever happens in a test has another cause than a period or a deadline that ran out.
TIMING = Timing(
    period=NEVER, deadline=NEVER, silence=NEVER, gathering=0, sample=0.01, retry=Backoff(0.01, 30)
)
BOTH_FLOWS = pytest.mark.parametrize("get_advice", [True, False])


class Agent:
    """The parts of `Controller` and `AdviceLoop` that a plugin uses, with no machine."""

    def __init__(self):
        self.state, self.problem, self.applied = running(), None, 0
        self._changed = asyncio.Event()
        self.start("web", request(cpu=3))

    def start(self, name, wanted):
        state, _ = transitions.apply(self.state, [workload(name, wanted)])
        self._commit(transitions.admit_queued(state, [f"{name}.0"]))

    def stop(self, name):
        self._commit(transitions.stop(self.state, [name])[0])

    def offer(self, advice):
        self._commit(reclaim.advised(self.state, advice))
        self.applied += 1

    @property
    def problems(self):
        return self

    def set(self, _, problem):
        self.problem = problem

    async def next_change(self):
        await self._changed.wait()

    def _commit(self, state):
        self.state = state
        self._changed.set()
        self._changed = asyncio.Event()

    def advised(self, name):
        return sum(block.size for block in self.state.advice.blocks if name in block.pools)


def sound(share=2, *more):
    return response(pool("reserve", ("R", 2)), pool("share", ("S", share)), *more)


def in_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


async def until(look):
    async with asyncio.timeout(PATIENCE):
        while not look():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def working(role):
    async with role:
        task = asyncio.create_task(role.run())
        try:
            yield
            assert not task.done()
        finally:
            task.cancel()
            await asyncio.wait([task])


@asynccontextmanager
async def plugin(path, **waits):
    agent = Agent()
    async with working(KatalystPlugin(agent, agent, path, replace(TIMING, **waits))):
        yield agent


def advisor(path, *, get_advice=True, **waits):
    session, timing = AdvisorSession(lambda _: even(), overlap=True), replace(TIMING, **waits)
    return working(AdvisorService(path, session, get_advice=get_advice, timing=timing))


@pytest.fixture
def path(caplog):
    with tempfile.TemporaryDirectory(prefix="corelot-test-") as folder:
        yield Path(folder, "cpu_advisor.sock")
    assert [r.message for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []


def test_the_pause_doubles_to_30_s_and_starts_anew_after_2_minutes():
    failures = [0]
    for lasted in (0, 0, 119, 0, 0, 0, 0, 0, 120, 0):
        failures.append(Timing().failures_after(failures[-1], lasted=lasted))
    pauses = [*map(Timing().retry.after, failures[1:])]
    assert pauses == [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30, 0.8, 1.6]


@in_loop
async def test_without_get_advice_it_pushes_watches_and_reports_changes(path):
    with ScriptedAdvisor(path, get_advice=False) as script:
        async with plugin(path) as agent:
            await until(lambda: script.received("ListAndWatch"))
            agent.start("db", dedicated(2))
            await until(lambda: len(script.calls) == 3)
            agent.stop("web")
            await until(lambda: len(script.calls) == 4)
            assert [(name, request and request.pod_uid) for name, request in script.calls] == [
                ("AddContainer", "web.0"),
                ("ListAndWatch", None),
                ("AddContainer", "db.0"),
                ("RemovePod", "web.0"),
            ]
            assert script.metadata["supports_get_advice"] == "true"


@in_loop
async def test_an_error_in_the_push_ends_the_attempt(path):
    with ScriptedAdvisor(path, get_advice=False, refuse=["AddContainer"]) as script:
        async with plugin(path) as agent:
            await until(lambda: script.received("ListAndWatch"))
            assert [name for name, _ in script.calls[:-1]] == ["AddContainer"] * 2
            assert agent.problem == f"AddContainer at {path}: INTERNAL, 'not now'"


@in_loop
async def test_a_change_that_cannot_be_sent_starts_the_conversation_again(path):
    with ScriptedAdvisor(path, get_advice=False, refuse=["RemovePod"]) as script:
        async with plugin(path) as agent:
            await until(lambda: script.received("ListAndWatch"))
            agent.stop("web")
            await until(lambda: len(script.received("ListAndWatch")) == 2)
            assert agent.problem.startswith("RemovePod at")


@in_loop
async def test_bad_advice_leaves_the_state_and_the_stream_intact(path):
    with ScriptedAdvisor(path, get_advice=False) as script:
        async with plugin(path) as agent:
            before = agent.state
            for bad, cause in (b"\xff", "no message"), (b"", "reserve"), (sound(99), "block S"):
                script.say(bad)
                await until(lambda cause=cause: cause in (agent.problem or ""))
                assert agent.state is before
            script.say(sound(5))
            await until(lambda: agent.advised("share") == 5)
            assert (agent.problem, len(script.received("ListAndWatch"))) == (None, 1)


@in_loop
async def test_after_stale_advice_it_asks_again_at_once(path):
    with ScriptedAdvisor(path, get_advice=True) as script:
        async with plugin(path) as agent:
            await until(lambda: script.calls)
            agent.start("db", dedicated(2))
            before = agent.state
            script.say(sound())
            await until(lambda: len(script.calls) == 2)
            assert (agent.state, agent.problem) == (before, None)
            assert "db.0" in script.received("GetAdvice")[1].entries
            script.say(sound(4, pod("db.0", "dedicated", ("X", 2, 0))))
            await until(lambda: agent.advised("share") == 4)


@in_loop
async def test_an_advisor_that_stays_stale_is_a_problem_and_is_not_hurried(path):
    with ScriptedAdvisor(path, get_advice=True) as script:
        for _ in range(9):
            script.say(sound(2, pod("gone.0", "dedicated")))
        async with plugin(path) as agent:
            await until(lambda: agent.problem)
            await asyncio.sleep(0.05)
            assert "gone.0" in agent.problem
            assert len(script.calls) == 2


@pytest.mark.parametrize(
    ("get_advice", "waits", "cause"),
    [
        (True, {"deadline": 0.1}, "no answer came in time"),
        (False, {"silence": 0.1}, "nothing came for 0.1 s"),
    ],
)
@in_loop
async def test_a_stalled_advisor_is_given_up_and_tried_again(path, get_advice, waits, cause):
    with ScriptedAdvisor(path, get_advice=get_advice) as script:
        async with plugin(path, **waits) as agent:
            await until(lambda: cause in (agent.problem or ""))
            await until(lambda: script.say(sound()) or agent.applied)


@BOTH_FLOWS
@in_loop
async def test_our_two_roles_follow_changes_and_find_each_other_again(path, get_advice):
    async with plugin(path, retry=Backoff(0.01, 0.02)) as agent:
        agent.start("batch", request("reclaimed"))
        await until(lambda: "nothing listens there" in (agent.problem or ""))
        async with advisor(path, get_advice=get_advice):
            await until(lambda: agent.advised("share") == 3)
            agent.start("api", request(cpu=2, pool="front"))
            await until(lambda: agent.advised("front") == 2)
        shutil.rmtree(path.parent)  # As systemd does with a RuntimeDirectory.
        async with advisor(path, get_advice=not get_advice):
            agent.start("db", dedicated(4))
            await until(lambda: agent.advised("reclaim") == 10)
            assert agent.problem is None
    assert list(path.parent.iterdir()) == []


@in_loop
async def test_the_advisor_forgets_what_the_checkpoint_lacks_but_not_what_came_meanwhile(path):
    state = running(workload("web", request(cpu=3)), workload("batch", request("reclaimed")))
    checkpoints = asyncio.Queue()
    described, asked = holdings.containers(*reported(state))["web.0"]["main"], []

    async def checkpoint(*_):
        asked.append(None)
        return await checkpoints.get()

    async def share_after(*states):
        for each in states:
            checkpoints.put_nowait(holdings.checkpoint(*reported(each)))
            advice = decode(m.AdviceResponse, await anext(stream))
        return sizes(advice, "share")[-1]

    theirs = Listener(path.with_name("cpu_plugin.sock"), [rpc.GET_CHECKPOINT.served_by(checkpoint)])
    await theirs.listen()
    async with advisor(path, period=0), RpcClient(path, NEVER) as peer:
        stream = peer.watch(rpc.LIST_AND_WATCH, NEVER)
        checkpoints.put_nowait(holdings.checkpoint(*reported(running())))
        await anext(stream)
        await until(lambda: len(asked) == 2)
        await peer.call(rpc.ADD_CONTAINER, described)
        checkpoints.put_nowait(holdings.checkpoint(*reported(running())))
        await anext(stream)
        assert await share_after(state) == 3
        checkpoints.put_nowait(holdings.checkpoint(*reported(running())))
        await anext(stream)
        assert await share_after(state) == 1
        with pytest.raises(CallError, match="another plugin has the stream"):
            await anext(peer.watch(rpc.LIST_AND_WATCH, NEVER))
    await theirs.close()


@in_loop
async def test_the_advisor_refuses_what_it_cannot_serve_and_goes_on(path):
    def wanting(mandatory):
        return m.AdviceRequest(wanted_gates={"new": m.FeatureGate("new", "CPU", mandatory)})

    async with advisor(path), RpcClient(path, NEVER) as peer:
        with pytest.raises(CallError, match="mandatory feature gate 'new'"):
            await peer.call(rpc.GET_ADVICE, wanting(True))
        with pytest.raises(CallError, match="needs a pod UID"):
            await peer.call(rpc.ADD_CONTAINER, m.ContainerMetadata())
        advice = decode(m.AdviceResponse, await peer.call(rpc.GET_ADVICE, wanting(False)))
        assert (advice.supported_gates, sizes(advice, "reclaim")) == ({}, {-1: 16})


@in_loop
async def test_only_a_socket_that_nobody_listens_on_is_replaced(path):
    listener = Listener(path, [])
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen(0)
        theirs = path.stat().st_ino
        for _ in ("with room in its queue", "without"):
            with pytest.raises(CorelotError, match="another process listens"):
                await listener.listen()
        await listener.close()
        assert path.stat().st_ino == theirs
    await listener.listen()
    assert stat.filemode(path.stat().st_mode) == "srw-------"
    path.unlink()
    path.write_text("kept")
    with pytest.raises(CorelotError, match="is no socket"):
        await listener.listen()
    assert path.read_text() == "kept"
