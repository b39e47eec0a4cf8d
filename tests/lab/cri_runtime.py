"""A stand-in for containerd on Windows. It speaks cri-api's own schema, on a pipe under Wine."""

import json
import queue
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc

from corelot.formats.topology.windows_groups import cpus_of
from tests.lab.cri_schema import SERVICE, message_types
from tests.lab.wine import on_drive
from tests.support.needs import REPOSITORY

SCRIPT = on_drive(REPOSITORY / "tests/lab/windows_node.py")


class CriRuntime(ExitStack):
    def __init__(self, wine):
        super().__init__()
        self.pipe = rf"\\.\pipe\runtime-{uuid.uuid4()}"
        self.folder = wine.folder / uuid.uuid4().hex
        self.folder.mkdir()
        self.drops_affinity, self.updates = False, []
        self._sandboxes, self._containers, self._jobs = {}, {}, {}
        self._events, self._lock = queue.Queue(), threading.RLock()
        methods = {
            "ListPodSandbox": lambda *_: {"items": [*self._sandboxes.values()]},
            "ListContainers": lambda *_: {"containers": [*self._containers.values()]},
            "UpdateContainerResources": self._update,
        }
        handlers = {name: _unary(name, method) for name, method in methods.items()}
        handlers["GetContainerEvents"] = grpc.unary_stream_rpc_method_handler(self._stream)
        routes = grpc.method_handlers_generic_handler(SERVICE, handlers)
        server = grpc.server(self.enter_context(ThreadPoolExecutor(8)), [routes])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(0).wait())
        self._under_wine = self.enter_context(wine.start(SCRIPT, "runtime", self.pipe, port))
        self.callback(self._under_wine.kill)
        self.tell("up")

    def tell(self, line):
        self._under_wine.stdin.write(f"{line}\n")
        self._under_wine.stdin.flush()
        return self._under_wine.stdout.readline().strip()

    def start(self, pod, name="app", *, rate=0, hyper_v=False):
        """Return the container's id. `rate` is the cap that the kubelet gives it."""
        uid, key = pod["metadata"]["uid"], uuid.uuid4().hex
        metadata = {field: pod["metadata"][field] for field in ("name", "uid", "namespace")}
        if not hyper_v:
            self.set_job(key, [], rate)
            self.tell(f"start {key}")
        self._sandboxes[uid] = {"id": f"s{uid}", "metadata": metadata}
        listed = {"id": key, "pod_sandbox_id": f"s{uid}", "metadata": {"name": name}}
        self._containers[key] = {**listed, "state": "CONTAINER_RUNNING"}
        self._events.put(key)
        return key

    def stop(self, key):
        self._containers[key]["state"] = "CONTAINER_EXITED"
        self._events.put(key)

    def cpus(self, key):
        return cpus_of(self._jobs[key][0])

    def rate(self, key):
        return self._jobs[key][1]

    def set_job(self, key, masks, rate):
        with self._lock:
            self._jobs[key] = masks, rate
            (draft := self.folder / "draft").write_text(json.dumps([masks, rate]))
            draft.replace(self.folder / key)

    def _update(self, request, context):
        key, wanted = request.container_id, request.windows
        self.updates.append(key)
        assert not any([wanted.cpu_shares, wanted.cpu_count, request.HasField("linux")])
        if key not in self._jobs:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "not for Hyper-V isolation")
        masks, rate = self._jobs[key]
        asked = [(each.cpu_group, each.cpu_mask) for each in wanted.affinity_cpus]
        self.set_job(
            key, masks if self.drops_affinity else asked or masks, wanted.cpu_maximum or rate
        )
        return {}

    def _stream(self, _, context):
        _, reply = message_types("GetContainerEvents")
        while context.is_active():
            with suppress(queue.Empty):
                yield reply(container_id=self._events.get(timeout=0.05)).SerializeToString()


def _unary(name, method):
    request, reply = message_types(name)
    return grpc.unary_unary_rpc_method_handler(
        lambda *arguments: reply(**method(*arguments)), request.FromString, reply.SerializeToString
    )
