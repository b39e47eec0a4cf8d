"""Talk to a QEMU over QMP, on a socket that it inherits from the agent."""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from corelot.model.errors import CorelotError

_LONGEST_LINE = 4 << 20
_LONGEST_ADDRESS = 107


class QmpError(CorelotError):
    """QEMU has refused a command, or does not answer."""


class HungUpError(QmpError):
    """Nothing listens, or it stopped. QEMU is ending, or never had the socket."""


class Vcpu(NamedTuple):
    """One CPU of a guest, and its thread on the host."""

    thread: int
    """The host's thread that runs it."""
    core: tuple[tuple[str, int], ...]
    """The same for vCPUs that the guest sees as siblings."""
    path: str


class QmpClient:
    """A connection to one QEMU's monitor."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def execute(self, command: str, **arguments: object) -> Any:
        try:
            self._writer.write(json.dumps({"execute": command, "arguments": arguments}).encode())
            while line := await self._reader.readline():
                match json.loads(line):  # The greeting and events come between the answers.
                    case {"return": answer}:
                        return answer
                    case {"error": {"desc": str(why)}}:
                        raise QmpError(f"QEMU refused {command}: {why}")
        except ValueError:
            raise QmpError(f"the answer to {command} is not QMP") from None
        except ConnectionError:
            pass
        raise HungUpError("it closed its QMP socket")

    async def vcpus(self) -> list[Vcpu]:
        listed = await self.execute("query-cpus-fast")
        try:
            return [_vcpu(each) for each in sorted(listed, key=lambda each: each["cpu-index"])]
        except (KeyError, TypeError, AttributeError):
            raise QmpError("the answer to query-cpus-fast is not QMP") from None

    async def status(self) -> str:
        match await self.execute("query-status"):
            case {"status": str(status)}:
                return status
        raise QmpError("the answer to query-status is not QMP")


def _vcpu(listed: Any) -> Vcpu:
    place = dict(listed.get("props", {}))
    if place.pop("thread-id", None) is None:  # Here it is the guest's SMT index.
        place["index"] = listed["cpu-index"]
    return Vcpu(listed["thread-id"], tuple(sorted(place.items())), listed["qom-path"])


@contextmanager
def listener(path: Path) -> Iterator[socket.socket]:
    """QEMU may run as a user who cannot create files where the agent keeps its own."""
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as created, _address(path) as address:
        created.bind(address)
        path.chmod(0o600)
        created.listen()
        yield created


@asynccontextmanager
async def connect(path: Path) -> AsyncIterator[QmpClient]:
    """It waits as long as QEMU takes, so the caller sets a deadline."""
    try:
        with _address(path) as address:
            reader, writer = await asyncio.open_unix_connection(address, limit=_LONGEST_LINE)
    except OSError as error:
        raise HungUpError(f"cannot reach its QMP socket: {error.strerror}") from None
    try:
        monitor = QmpClient(reader, writer)
        await monitor.execute("qmp_capabilities")
        yield monitor
    finally:
        writer.close()


@contextmanager
def _address(path: Path) -> Iterator[str]:
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_CLOEXEC)
    try:
        yield f"/proc/{os.getpid()}/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
