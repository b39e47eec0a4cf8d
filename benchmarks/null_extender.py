"""An extender that passes every node. It shows what the calls alone cost kube-scheduler."""

import asyncio
import re
import sys


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while True:
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"Content-Length: (\d+)", head)[0]))
        reply = b"{" + body[body.rindex(b'"NodeNames"') :] if b"/filter" in head else b"[]"
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(reply), reply))


async def _main(port: int) -> None:
    await (await asyncio.start_server(_serve, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1])))
