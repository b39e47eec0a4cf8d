"""A stand-in for containerd, with a folder for its cgroups. tests/cluster has the real one."""

import asyncio
import secrets
import threading
from contextlib import closing, suppress

from msgspec.structs import replace

from corelot.formats.kubernetes.pods.pod import read_served_pod
from corelot.kube.agent.container_resources import ContainerResources
from corelot.kube.agent.linux.nri import messages as nri
from corelot.kube.agent.linux.nri.convert import container_resources_of, resources_of
from corelot.kube.agent.linux.nri.ttrpc import CALLED, REQUEST, RESPONSE, SERVED, framed, messages
from corelot.model.cpuset import CpuSet

_LISTED_AT_ONCE = 2


class CreationError(Exception):
    pass


class Runtime:
    def __init__(self, socket, cgroups):
        self.socket, self.cgroups = socket, cgroups
        self.calls, self.updates, self.deaf = [], 0, False
        self._plugins, self._pods, self._containers = [], {}, {}
        self._loop, self._turn = asyncio.new_event_loop(), asyncio.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        self._do(self._listen())
        return self

    def __exit__(self, *_):
        self._do(self._hang_up())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def restart(self):
        self._do(self._hang_up())
        self._do(self._listen())

    def start(self, pod, name="app"):
        """Return the folder of the new container's cgroup. `pod` comes from the API server."""
        return self._do(self._create(pod, name))

    def stop(self, folder):
        container = self._containers.pop(folder.name)
        request = nri.ContainerRequest(self._pods[container.pod_id], container)
        self._do(self._tell("StopContainer", request, nri.Updates))

    def _do(self, step):
        return asyncio.run_coroutine_threadsafe(step, self._loop).result(30)

    async def _listen(self):
        self._talks = []
        self._server = await asyncio.start_unix_server(self._greet, self.socket)

    async def _hang_up(self):
        self._server.close()
        for talk in self._talks:
            talk.cancel()
        await asyncio.gather(*self._talks, return_exceptions=True)
        await asyncio.sleep(0)

    async def _greet(self, reader, writer):
        self._talks.append(asyncio.current_task())
        plugin = _Plugin(writer)
        with (
            closing(writer),
            suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError),
        ):
            async for channel, stream, body in messages(reader):
                if channel == SERVED:
                    plugin.answers.put_nowait(nri.decode(nri.Answer, body))
                    continue
                self.calls.append(nri.decode(nri.Call, body).method)
                writer.write(framed(CALLED, stream, RESPONSE, nri.Answer()))
                self._talks.append(asyncio.create_task(self._synchronize(plugin)))
        plugin.events = 0
        plugin.answers.put_nowait(nri.Answer())

    async def _synchronize(self, plugin):
        async with self._turn:
            events = (await plugin.ask("Configure", nri.Empty(), nri.Subscription)).events
            listed = list(self._containers.values())
            for first in range(0, len(listed), _LISTED_AT_ONCE):
                part = nri.Listing([], listed[first : first + _LISTED_AT_ONCE], more=True)
                await plugin.ask("Synchronize", part, nri.Updates)
            last = nri.Listing(list(self._pods.values()))
            self._apply((await plugin.ask("Synchronize", last, nri.Updates)).updates)
            plugin.events = events * (not plugin.writer.is_closing())
            self._plugins.append(plugin)

    async def _create(self, value, name):
        metadata = value["metadata"]
        uid, key = metadata["uid"], secrets.token_hex(32)
        pod = nri.Pod(
            *(uid, metadata["name"], uid, metadata["namespace"], metadata.get("annotations", {})),
            nri.LinuxPod(f"/kubepods/pod{uid}"),
        )
        read = read_served_pod(value).template.requests
        [spec] = (each for each in read.containers if each.name == name)
        asked = ContainerResources(
            shares=max(spec.millicores * 1024 // 1000, 2), quota=spec.limit * 100
        )
        linux = nri.LinuxContainer(resources_of(asked), f"{pod.linux.cgroup_parent}/{key}")
        container, folder = (
            nri.Container(key, uid, name, 3, linux),
            self.cgroups / linux.cgroups_path[1:],
        )
        if uid not in self._pods:
            folder.parent.mkdir(parents=True)
            for file, value in (("cpu.idle", "0"), ("cpu.weight", "100")):
                (folder.parent / file).write_text(value)
            (folder.parent / "cpu.max").write_text(f"{read.cpu_limit * 100 or 'max'} 100000")
        self._pods[uid] = pod
        async with self._turn:
            reply = await self._ask(
                "CreateContainer", nri.ContainerRequest(pod, container), nri.Creation
            )
            folder.mkdir()
            self._containers[key] = container
            self._set(
                key, reply.adjustment.linux.resources if reply.adjustment else nri.Resources()
            )
        return folder

    async def _tell(self, method, request, kind):
        async with self._turn:
            await self._ask(method, request, kind)

    async def _ask(self, method, request, kind):
        reply = kind()
        for plugin in self._plugins:
            if plugin.events >> (nri.Event.CREATE - 1) & 1:
                reply = await plugin.ask(method, request, kind)
                self._apply(reply.updates)
        return reply

    def _apply(self, updates):
        for update in updates:
            self.updates += 1
            if update.container_id in self._containers and not self.deaf:
                self._set(update.container_id, update.linux.resources)

    def _set(self, key, resources):
        old = self._containers[key]
        tuning = container_resources_of(resources).over(container_resources_of(old.linux.resources))
        self._containers[key] = replace(
            old, linux=replace(old.linux, resources=resources_of(tuning))
        )
        quota = f"{tuning.quota if tuning.quota > 0 else 'max'} 100000"
        files = {"cpuset.cpus": tuning.cpus, "cpuset.mems": tuning.mems, "cpu.max": quota}
        for file, content in {
            **files,
            "cpu.weight": 1 + (tuning.shares - 2) * 9999 // 262142,
        }.items():
            (new := self.cgroups / "next").write_text(str(content))
            new.rename(self.cgroups / old.linux.cgroups_path[1:] / file)


class _Plugin:
    def __init__(self, writer):
        self.writer, self.answers, self.events = writer, asyncio.Queue(), 0

    async def ask(self, method, request, kind):
        call = nri.Call("nri.pkg.api.v1alpha1.Plugin", method, nri.encode(request))
        self.writer.write(framed(SERVED, 1, REQUEST, call))
        answer = await self.answers.get()
        if answer.status.code:
            raise CreationError(answer.status.text)
        return nri.decode(kind, answer.payload)


def cpus_in(cgroup):
    return CpuSet.parse((cgroup / "cpuset.cpus").read_text())


def quota_in(cgroup):
    return (cgroup / "cpu.max").read_text().split()[0]
