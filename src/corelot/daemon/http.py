"""Serve a few routes on a TCP port."""

from collections.abc import Iterable

from aiohttp import web

from corelot.model.errors import InputError

Address = tuple[str, int]


async def listen_at(
    address: Address, routes: Iterable[web.RouteDef], setting: str
) -> web.AppRunner:
    """`setting` is what the user gave the address as."""
    application = web.Application()
    application.add_routes(routes)
    server = web.AppRunner(application, access_log=None)
    await server.setup()
    try:
        await web.TCPSite(server, *address).start()
    except OSError as error:
        await server.cleanup()
        where = ":".join(map(str, address))
        cause = f"cannot listen on {where} ({error.strerror}); choose another address"
        raise InputError(f"{setting}: {cause}") from None
    return server
