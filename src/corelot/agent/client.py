"""Talk to the agent, and start one if need be.

`corelot run` waits for every import here, and `http.client` alone costs more than the request.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from corelot.agent.home import Home
from corelot.host.cli_platform import Connection, cli_platform
from corelot.host.enforcer import ProcessId
from corelot.host.environment import for_corelot, path_and_locale
from corelot.model.errors import CorelotError, InputError, escape_control_chars

Json = dict[str, Any]

ENVIRONMENT_HEADER = "Corelot-Environment"

# A request may take as long as a workload does to stop, so silence is checked by asking again.
_SILENCE_SECONDS, _CHECK_SECONDS, _LONGEST_SILENCE = 3, 4, 120
_HUNG_SECONDS = _SILENCE_SECONDS + _CHECK_SECONDS
_RETRY_SECONDS, _REPAIR_SECONDS = 0.05, 2


class NoAgentError(CorelotError):
    """No agent has the home."""


class HungAgentError(CorelotError):
    """An agent has the home, and does not answer."""


class Client:
    """Requests to the agent of one home."""

    def __init__(self, home: Home) -> None:
        self.home = home

    def status(self, *, wait: bool = True) -> Json:
        """Unless `wait`, give up on an agent as soon as it seems to hang."""
        return self.request("GET", "/v1/status", wait=wait)

    def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        wait: bool = True,
        doing: str = "",
    ) -> Json:
        """`doing` is said at a terminal if the answer takes long."""
        content = json.dumps(body).encode() if body is not None else b""
        head = (
            f"{method} {path} HTTP/1.0\r\nContent-Length: {len(content)}\r\n"
            f"{ENVIRONMENT_HEADER}: {json.dumps(path_and_locale(os.environ))}\r\n\r\n"
        )
        on_silence = self._watchdog(_LONGEST_SILENCE if wait else 0, doing)
        with closing(self._connect()) as connection:
            try:
                answer = connection.exchange(head.encode() + content, _SILENCE_SECONDS, on_silence)
                head_of_reply, _, content = answer.partition(b"\r\n\r\n")
                status, reply = int(head_of_reply.split()[1]), dict(json.loads(content))
            except (OSError, IndexError, ValueError):
                log = self.home.agent_log
                raise CorelotError(f"the agent did not answer; see {log}, and try again") from None
        if status >= 400:
            raise (InputError if status in (400, 404, 413) else CorelotError)(reply["error"])
        return reply

    def is_running(self) -> bool:
        try:
            self._connect().close()
        except NoAgentError:
            return False
        return True

    def start_agent(self, settings: Json | None = None) -> bool:
        """Start an agent unless one is running, and tell whether this call did."""
        if self.is_running():
            return False
        self.home.prepare()
        # Of many commands that find no agent, one starts it and the others wait here.
        lock = None
        with suppress(OSError):  # The disk has no inode left. The agents' own locks will do.
            lock = self.home.lock("start", wait=True)
        try:
            return not self.is_running() and self._spawn(settings or {})
        finally:
            if lock is not None:
                os.close(lock)

    def wait_for_end(self, agent: ProcessId) -> None:
        """Wait for an agent that has said that it ends, so that the next finds the home free."""
        deadline = time.monotonic() + _LONGEST_SILENCE
        while cli_platform.is_alive(agent):
            if time.monotonic() > deadline:
                raise HungAgentError(f"the agent, process {agent.pid}, does not end; kill it")
            time.sleep(0.01)

    def _spawn(self, settings: Json) -> bool:
        command = [sys.executable, "-P", "-m", "corelot.agent", str(self.home.path)]
        try:
            log = cli_platform.open_private(self.home.agent_log, os.O_WRONLY | os.O_APPEND)
        except OSError:  # The disk has no inode left, and `down` has to work all the same.
            log = os.open(os.devnull, os.O_WRONLY)
        try:
            # It answers on standard output once it serves.
            given = json.dumps(settings).encode()
            answer = cli_platform.start_detached(command, given, log, _for_the_agent(os.environ))
        finally:
            os.close(log)
        if not answer:
            raise CorelotError(f"the agent did not start; see {self.home.agent_log}")
        reply = json.loads(answer)
        if "error" in reply:
            raise (InputError if reply["bad_input"] else CorelotError)(reply["error"])
        for warning in reply["warnings"]:
            _warn(warning)
        return bool(reply["started"])

    def _connect(self, seconds: int = _HUNG_SECONDS) -> Connection:
        """An agent whose socket was deleted makes a new one within a second."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < seconds:
            try:
                return cli_platform.connect(self.home.socket, seconds)
            except (FileNotFoundError, ConnectionRefusedError):
                if not self._is_socket_due(waited):
                    raise NoAgentError(f"no agent is running in {self.home.path}") from None
                time.sleep(_RETRY_SECONDS)
            except TimeoutError:
                break
            except OSError as error:
                refused = isinstance(error, PermissionError)
                cause = "it is another user's" if refused else error.strerror
                raise CorelotError(f"cannot reach the agent in {self.home.path}: {cause}") from None
        raise self._hung(seconds)

    def _is_socket_due(self, waited: float) -> bool:
        if pid_file := self.home.read_pid_file():
            return pid_file.serves
        # With no pid file it is starting or ending, or has lost that file too.
        holder = cli_platform.name_lock_holder(self.home.name)
        if holder is None or holder.pid == os.getpid():
            return False
        return waited < _REPAIR_SECONDS or cli_platform.is_stopped(holder)

    def _agent(self) -> ProcessId | None:
        pid_file = self.home.read_pid_file()
        return pid_file.process if pid_file else cli_platform.name_lock_holder(self.home.name)

    def _watchdog(self, longest: int, doing: str) -> Callable[[], None]:
        """Return what reports an agent that answers nobody, and in the end gives up on it."""
        silent = 0

        def on_silence() -> None:
            nonlocal silent, doing
            if doing and sys.stderr.isatty():
                _warn(doing)
            doing = ""
            silent = 0 if self._answers() else silent + _HUNG_SECONDS
            holder = self._agent()
            if silent > longest or (silent and holder and cli_platform.is_stopped(holder)):
                raise self._hung(silent)
            if silent == _HUNG_SECONDS:  # It may only be waiting for systemd, or for a disk.
                _warn(f"{self._silence(silent)}; waiting up to {longest} s")

        return on_silence

    def _answers(self) -> bool:
        def give_up() -> None:
            raise HungAgentError

        try:
            with closing(self._connect(_CHECK_SECONDS)) as connection:
                connection.exchange(b"GET /healthz HTTP/1.0\r\n\r\n", _CHECK_SECONDS, give_up)
        except HungAgentError:
            return False
        except (OSError, CorelotError):
            pass  # It is ending, and our request ends with it.
        return True

    def _silence(self, seconds: int) -> str:
        holder = self._agent()
        who = f"process {holder.pid}" if holder else f"in {self.home.path}"
        return f"the agent, {who}, has not answered for {seconds} s"

    def _hung(self, seconds: int) -> HungAgentError:
        holder = self._agent()
        if holder and cli_platform.is_stopped(holder):
            remedy = f"it is stopped, so run `kill -CONT {holder.pid}`"
        else:
            remedy = "if that lasts, kill it: workloads run on, and the next agent adopts them"
        return HungAgentError(f"{self._silence(seconds)}; {remedy}")


def _for_the_agent(env: Mapping[str, str]) -> dict[str, str]:
    """It outlives this command, whose environment may hold secrets."""
    return cli_platform.login_variables() | for_corelot(env) | path_and_locale(env)


def _warn(message: str) -> None:
    print(f"corelot: {escape_control_chars(message)}", file=sys.stderr)
