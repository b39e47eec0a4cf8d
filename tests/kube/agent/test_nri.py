"""The wire, against bytes that are spelt out here."""

import asyncio
import struct
from contextlib import closing, suppress
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st

from corelot.daemon.protobuf import BadMessageError
from corelot.host.linux.cgroup.files import NO_QUOTA
from corelot.kube.agent.container_resources import ContainerResources
from corelot.kube.agent.linux.nri import messages as nri
from corelot.kube.agent.linux.nri.convert import updates_of
from corelot.kube.agent.linux.nri.ttrpc import NriError, converse, messages
from corelot.model.errors import CorelotError
from tests.support.machines import cpus


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def frame(channel, data):
    return struct.pack(">II", channel, len(data)) + data


def request(method):
    body = field(2, method.encode())
    return struct.pack(">IIBB", len(body), 7, 1, 0) + body


def exchange(tmp_path, sent, handlers, frames):
    """Return the frames that follow the registration, and how the conversation ended."""
    received = []

    async def runtime(reader, writer):
        with closing(writer):
            writer.write(sent)
            for _ in range(1 + frames):
                channel, size = struct.unpack(">II", await reader.readexactly(8))
                received.append((channel, await reader.readexactly(size)))

    async def talk():
        async with await asyncio.start_unix_server(runtime, tmp_path / "s"):
            with pytest.raises(NriError) as ended:
                await converse(tmp_path / "s", "50", handlers)
            await asyncio.sleep(0.01)
        return str(ended.value)

    ending = asyncio.run(talk())
    assert received[0][0] == 2
    assert received[0][1].endswith(field(3, field(1, b"corelot") + field(2, b"50")))
    return received[1:], ending


def test_an_update_has_only_what_is_to_change():
    [update] = updates_of({"id": ContainerResources(cpus("2-3"), quota=NO_QUOTA)})
    cpu = field(2, b"\x08" + b"\xff" * 9 + b"\x01") + field(6, b"2-3")
    assert nri.encode(update) == field(1, b"id") + field(2, field(1, field(2, cpu))) + b"\x18\x01"


def test_requests_are_cut_anywhere_and_long_answers_after_4096_bytes(tmp_path):
    async def long(_):
        return nri.Registration("x" * 15_000)

    sent = b"".join(frame(1, bytes([byte])) for byte in request("Long"))
    (first, rest), ending = exchange(tmp_path, sent, {"Long": long}, 2)
    assert (first[0], len(first[1]), rest[0]) == (1, 4096, 1)
    assert struct.unpack_from(">IIB", first[1]) == (4096 + len(rest[1]) - 10, 7, 2)
    assert "the runtime closed the connection" in ending


def test_an_unknown_method_is_unimplemented_and_a_refusal_has_its_cause(tmp_path):
    async def refuse(_):
        raise CorelotError("no room")

    sent = frame(1, request("RunPodSandbox") + request("CreateContainer"))
    answers, _ = exchange(tmp_path, sent, {"CreateContainer": refuse}, 2)
    unknown, refused = (nri.decode(nri.Answer, data[10:]).status for _, data in answers)
    assert (unknown.code, refused) == (12, nri.Status(9, "corelot: no room"))


def test_another_protocol_is_an_error(tmp_path):
    assert "does not speak NRI" in exchange(tmp_path, b"HTTP/1.1 400 Bad", {}, 0)[1]


@pytest.mark.parametrize(
    "sent", [struct.pack(">II", 1, 1 << 30), frame(1, struct.pack(">IIBB", 1 << 30, 7, 1, 0))]
)
def test_too_long_a_message_is_refused_before_it_arrives(tmp_path, sent):
    assert "1,073,741,824 bytes; the most is 256Mi" in exchange(tmp_path, sent, {}, 0)[1]


async def bodies_in(data):
    reader, found = asyncio.StreamReader(), []
    reader.feed_data(data)
    reader.feed_eof()
    with suppress(asyncio.IncompleteReadError):
        async for _, _, body in messages(reader):
            found.append(body)
    return found


@given(st.lists(st.binary(max_size=20), max_size=3), st.sets(st.integers(0, 90)))
def test_any_bodies_come_whole_however_they_are_cut(bodies, cuts):
    data = b"".join(struct.pack(">IIBB", len(body), 7, 1, 0) + body for body in bodies)
    frames = (frame(1, data[a:b]) for a, b in pairwise([0, *sorted(cuts), None]))
    assert asyncio.run(bodies_in(b"".join(frames))) == bodies


@given(st.binary(max_size=12) | st.binary(max_size=6).map(lambda data: field(2, data)))
def test_any_bytes_are_a_call_or_garbled(data):
    with suppress(BadMessageError):
        call = nri.decode(nri.Call, data)
        assert nri.decode(nri.Call, nri.encode(call)) == call


def test_a_missing_socket_is_named(tmp_path):
    with pytest.raises(NriError, match=r"there is no .*nri\.sock; turn NRI on"):
        asyncio.run(converse(tmp_path / "nri.sock", "50", {}))
