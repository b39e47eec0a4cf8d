"""What runs under Wine to make it a Kubernetes node. The first argument says which part.

`runtime PIPE PORT` passes a named pipe on to a port, and makes the jobs of containers.
`corelot FOLDER ...` is the command on two processor groups. Wine's jobs can have no affinity and no
cap, so those are read from files in the folder.
"""

import asyncio
import ctypes
import json
import struct
import subprocess
import sys
from pathlib import Path

from corelot.host.windows import win32
from tests.support.windows_machines import LAYOUTS, affinities, laid_out


async def relay(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
    except OSError:
        pass
    writer.close()


async def be_runtime(pipe, port):
    """It obeys lines such as `start ID`, and answers each."""
    loop, servers, connections, jobs = asyncio.get_running_loop(), [], [], {}

    async def connected(reader, writer):
        connections.append(writer)
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(reader, their_writer), relay(their_reader, writer))

    def protocol():
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), connected)

    while words := (await asyncio.to_thread(sys.stdin.readline)).split():
        answer = ""
        match words:
            case ["up"]:
                servers = await loop.start_serving_pipe(protocol, pipe)
            case ["down"]:
                for each in (*servers, *connections):
                    each.close()
            case ["start", container]:
                job = win32.open_native("NtCreateJobObject", 0x1F001F, f"\\Container_{container}")
                child = subprocess.Popen(["cmd"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
                win32.call("AssignProcessToJobObject", job, int(child._handle))
                jobs[container] = job, child
            case ["priority", container]:
                answer = win32.call("GetPriorityClass", int(jobs[container][1]._handle))
        print(answer, flush=True)


def with_two_groups(folder, real=win32.invoke):
    containers, layout = {}, LAYOUTS["2 x 35"]

    def answer(data, buffer, length):
        ctypes.memmove(length, struct.pack("<I", len(data)), 4)
        if buffer is None or len(buffer) < len(data):
            return 0, win32.INSUFFICIENT_BUFFER
        ctypes.memmove(buffer, data, len(data))
        return 1, 0

    def invoke(function, arguments):
        match function, *arguments:
            case "GetLogicalProcessorInformationEx", _, buffer, length:
                return answer(b"".join(layout.records()), buffer, length)
            case "GetActiveProcessorCount", group:
                return 70 if group == 0xFFFF else 35, 0
            case ("GetActiveProcessorGroupCount",):
                return 2, 0
            case "NtQuerySystemInformationEx", *_, buffer, size, length:
                answer(bytes(size), buffer, length)
                return 0, 0
            case "QueryInformationJobObject", job, 14 | 15 as kind, buffer, _, length if job:
                masks, rate = json.loads((folder / containers[job]).read_text())
                rated = laid_out(8, (0, 4, 5 * bool(rate)), (4, 4, rate))
                return answer(affinities(dict(masks)) if kind == 14 else rated, buffer, length)
        result = real(function, arguments)
        if function == "NtOpenJobObject":
            name = ctypes.string_at(struct.unpack_from("<Q", arguments[2], 16)[0], 16)
            size, address = struct.unpack("<H6xQ", name)
            path = ctypes.string_at(address, size).decode("utf-16-le")
            containers[win32.number(arguments[0])] = path.removeprefix("\\Container_")
        return result

    return invoke


if __name__ == "__main__":
    if sys.argv[1] == "runtime":
        asyncio.run(be_runtime(sys.argv[2], int(sys.argv[3])))
    else:
        from corelot.cli.main import main

        win32.invoke = with_two_groups(Path(sys.argv[2]))
        main(sys.argv[3:])
