"""The CRI client against real containerd, in the guest."""

import asyncio
import os
import subprocess
from contextlib import closing
from pathlib import Path

import grpc
import pytest

from corelot.kube.agent.windows import cri
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError
from tests.lab.cri_schema import SERVICE, message_types
from tests.lab.machine import in_guests
from tests.support.live import PATIENCE, eventually
from tests.support.needs import need

SOCKET = "/run/containerd/containerd.sock"
CONFIG = """version = 2
root = "/run/containerd-root"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/busybox:1"
  disable_apparmor = true
"""
ON_THE_HOSTS_NETWORK = {"security_context": {"namespace_options": {"network": "NODE"}}}


def call(method, **fields):
    request, reply = message_types(method)
    with grpc.insecure_channel(f"unix:{SOCKET}") as channel:
        send = channel.unary_unary(
            f"/{SERVICE}/{method}", request.SerializeToString, reply.FromString
        )
        return send(request(**fields))


@pytest.fixture
def containerd(machine, tmp_path):
    runtime = os.environ["GUEST_RUNTIME"]
    need(runtime, "needs containerd; run tests/lab/guest/runtime.sh fetch")
    (config := tmp_path / "config.toml").write_text(CONFIG)
    env = {"PATH": f"{runtime}/bin:/usr/sbin:/usr/bin", "GOMAXPROCS": "2"}
    with subprocess.Popen(
        ["containerd", "--config", config, "--log-level=error"], env=env
    ) as daemon:
        try:
            eventually(Path(SOCKET).exists)
            load = "ctr", "--namespace", "k8s.io", "images", "import", f"{runtime}/image.tar"
            subprocess.run(load, env=env, check=True)
            yield daemon
        finally:
            daemon.kill()


@in_guests("cgroup2")
def test_it_lists_follows_and_updates_containers(containerd):
    metadata = {"name": "db", "uid": "uid-1", "namespace": "prod"}
    config = {"metadata": metadata, "annotations": {"a": "b"}, "linux": ON_THE_HOSTS_NETWORK}
    app = {"metadata": {"name": "app"}, "image": {"image": "localhost/busybox:1"}}
    app["linux"] = ON_THE_HOSTS_NETWORK

    async def converse(client):
        async def after_event(method, **fields):
            news.clear()
            reply = await asyncio.to_thread(call, method, **fields)
            await asyncio.wait_for(news.wait(), PATIENCE)
            return reply, await client.live_containers()

        events = asyncio.create_task(client.set_on_events(news := asyncio.Event()))
        assert await client.live_containers() == []
        sandbox = (await after_event("RunPodSandbox", config=config))[0].pod_sandbox_id
        fields = {"pod_sandbox_id": sandbox, "config": app, "sandbox_config": config}
        created, listed = await after_event("CreateContainer", **fields)
        key, pod = (
            created.container_id,
            cri.Sandbox(sandbox, cri.Metadata("uid-1", "prod"), {"a": "b"}),
        )
        assert listed == [(pod, cri.Container(key, sandbox, cri.Name("app"), cri.CREATED))]
        [(_, running)] = (await after_event("StartContainer", container_id=key))[1]
        assert running.state == cri.RUNNING

        # It takes the request and, like an old containerd on Windows, changes nothing.
        await client.update(key, CpuSet.parse("2-3,64"), 5000)
        with pytest.raises(cri.RefusedError, match="not found"):
            await client.update("absent", CpuSet.parse("2"))
        assert (await after_event("StopContainer", container_id=key))[1] == []
        await asyncio.to_thread(call, "StopPodSandbox", pod_sandbox_id=sandbox)

        containerd.kill()
        with pytest.raises(CorelotError, match="connection broke"):
            await events
        with pytest.raises(CorelotError, match=SOCKET):
            await client.live_containers()

    async def main():
        with closing(cri.CriClient(SOCKET)) as client:
            await converse(client)

    asyncio.run(main())
