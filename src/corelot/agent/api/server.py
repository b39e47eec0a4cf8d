"""The JSON API on the agent's socket. docs/api.md lists the routes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from corelot.agent.api.commands import CommandService
from corelot.agent.api.status import StatusService
from corelot.agent.client import ENVIRONMENT_HEADER
from corelot.agent.home import Home
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Change, Phase
from corelot.daemon.monitoring import Monitoring
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.workloads import read_workload
from corelot.formats.text import fields
from corelot.formats.text.fields import Value
from corelot.formats.text.json_tree import parse_json_value
from corelot.host.environment import path_and_locale
from corelot.host.platform import platform
from corelot.model.errors import CorelotError, InputError, explain
from corelot.model.quantity import MIB, format_bytes

MAX_REQUEST_BYTES, _MAX_HEADER_BYTES = 16 * MIB, MIB
_LAST_ANSWERS_SECONDS = 2.0


class ApiServer:
    """The routes of an agent that runs its own processes."""

    def __init__(
        self,
        service: CommandService,
        monitoring: Monitoring,
        leave: Callable[[], list[str]],
        end: Callable[[], None],
    ) -> None:
        """Both end the agent. `leave` first restores the machine, and returns what it could not."""
        self._service, self._monitoring, self._leave, self._end = service, monitoring, leave, end
        self._applying = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            *reading_routes(self._service),
            web.post("/v1/apply", self._apply),
            web.post("/v1/run", self._run),
            web.post("/v1/restart", self._restart),
            web.post("/v1/stop", self._stop),
            web.post("/v1/down", self._down),
            web.post("/v1/shutdown", self._shutdown),
            web.post("/v1/power/remove", self._remove_power),
            *self._monitoring.routes,
        ]

    async def _apply(self, request: web.Request) -> web.Response:
        asked, env = read_apply_request(await _body(request)), _environment(request)
        service, workloads, prune = self._service, asked.workloads, asked.prune
        async with self._applying:
            before = service.controller.state
            settings = asked.settings(before.settings, before.topology)
            if asked.dry_run:
                return web.json_response(
                    await service.dry_run(workloads, settings, env, prune=prune)
                )
            # A port that the agent is still waiting for must hold up no other change.
            moves = settings.metrics != before.settings.metrics
            async with self._monitoring.moving_to(settings.metrics) if moves else nullcontext():
                changes = service.apply(workloads, settings, env, prune=prune)
        return web.json_response(await service.until_applied(before, changes))

    async def _restart(self, request: web.Request) -> web.Response:
        found = fields.fields(await _body(request), {"names": fields.list_of(fields.text)})
        before = self._service.controller.state
        changes = self._service.restart(fields.required(found, "names", "[web]"))
        reply = await self._service.until_applied(before, changes)
        # There is nothing to go back to. Its `rollout_error` tells of the failure.
        changed = (
            name for name, change in reply["changes"].items() if change is Change.ROLLED_BACK
        )
        undone = [n for n in changed if n in before.instances and not before.instances[n].previous]
        reply["changes"] |= dict.fromkeys(undone, Change.RESTARTED)
        return web.json_response(reply)

    async def _run(self, request: web.Request) -> web.Response:
        """Place the caller itself. The kernel says who that is, so nobody can name another."""
        workload = read_workload(await _body(request))
        if workload.indices != (0,):
            raise InputError("replicas: one process is one instance; remove the key")
        wait = fields.under("wait", fields.boolean, request.query.get("wait", "false"))
        return web.json_response(await self._service.attach(workload, _peer(request)[0], wait=wait))

    async def _stop(self, request: web.Request) -> web.Response:
        found = fields.fields(await _body(request), {"names": fields.list_of(fields.text)})
        before = self._service.controller.state
        stopped = await self._service.stop(fields.required(found, "names", "[web]"))
        return web.json_response(self._stopped(stopped, before))

    async def _down(self, request: web.Request) -> web.Response:
        found = fields.fields(await _body(request), {"only_if_empty": fields.boolean})
        if found.get("only_if_empty") and self._service.controller.has_work:
            return web.json_response({"stopped": [], "down": False})
        before = self._service.controller.state
        stopped = await self._service.stop_all()
        left = {"warnings": warnings} if (warnings := self._leave()) else {}
        return web.json_response({**self._stopped(stopped, before), "down": True, **left})

    async def _shutdown(self, _: web.Request) -> web.Response:
        stopped = await self._service.shut_down()
        self._end()
        return web.json_response(self._stopped(stopped, self._service.controller.state))

    def _stopped(self, names: list[str], before: State) -> dict[str, object]:
        killed = self._service.killed(names)
        known = (before.instances[name] for name in names if name in before.instances)
        released = [
            each.name for each in known if each.is_external and each.phase is not Phase.GONE
        ]
        optional = {"killed": killed, "released": released}
        return {"stopped": names, **{key: each for key, each in optional.items() if each}}

    async def _remove_power(self, request: web.Request) -> web.Response:
        found = fields.fields(await _body(request), {"names": fields.list_of(fields.text)})
        async with self._applying:
            self._service.remove_power(fields.required(found, "names", "[PowerProfile/eco]"))
        return web.json_response(self._service.document("power"))


def reading_routes(service: StatusService) -> list[web.RouteDef]:
    async def get(name: str, _: web.Request) -> web.Response:
        return web.json_response(service.document(name))

    documents = [web.get(f"/v1/{name}", partial(get, name)) for name in service.document_names]
    return [*documents, *service.routes]


async def listen(
    home: Home, routes: list[web.RouteDef], stack: AsyncExitStack
) -> Callable[[], Awaitable[None]]:
    """Return what makes the socket anew."""
    application = web.Application(middlewares=[_owner_only], client_max_size=MAX_REQUEST_BYTES)
    application.add_routes(routes)
    runner = web.AppRunner(
        application,
        access_log=None,
        shutdown_timeout=_LAST_ANSWERS_SECONDS,
        max_field_size=_MAX_HEADER_BYTES,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    socket = await stack.enter_async_context(AsyncExitStack())

    async def listen_again() -> None:
        assert runner.server is not None
        await socket.aclose()
        await socket.enter_async_context(platform.listening(home.socket, runner.server))

    await listen_again()
    return listen_again


@web.middleware
async def _owner_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Let only the owner in, whatever the socket's mode has become, and answer errors in JSON."""
    try:
        if not _peer(request)[1]:
            raise web.HTTPForbidden
        return await handler(request)
    except web.HTTPRequestEntityTooLarge as error:
        limit = format_bytes(MAX_REQUEST_BYTES)
        status, message = error.status, f"the request is larger than {limit}; apply it in parts"
    except web.HTTPException as error:
        status, message = error.status, f"{request.method} {request.path}: {error.reason}"
    except CorelotError as error:
        status, message = 400 if isinstance(error, InputError) else 409, str(error)
    except OSError as error:
        status, message = 500, explain(error)
    return web.json_response({"error": message}, status=status)


def _peer(request: web.Request) -> tuple[int, bool]:
    if request.transport is None:
        raise ConnectionResetError("the caller has gone")
    return platform.caller(request.transport)


async def _body(request: web.Request) -> Value:
    return fields.under("the request", parse_json_value, await request.read() or "{}")


def _environment(request: web.Request) -> dict[str, str]:
    def read(written: str) -> dict[str, str]:
        return fields.map_of(fields.text, fields.text)(parse_json_value(written))

    written = request.headers.get(ENVIRONMENT_HEADER, "{}")
    return path_and_locale(fields.under(ENVIRONMENT_HEADER, read, written))
