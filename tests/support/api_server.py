"""A stand-in for the API server, with as much of it as the scheduler uses."""

import asyncio
from collections import defaultdict
from copy import deepcopy

from msgspec import json

from corelot.formats.kubernetes.index import Kind, path_of
from corelot.kube.client.api import ApiError, decode
from corelot.kube.scheduler.gangs import POD_GROUPS

PODS = path_of(Kind.POD)
NAMESPACED = {
    "Pod",
    "PersistentVolumeClaim",
    "PodDisruptionBudget",
    "PodGroup",
    "VirtualMachineInstance",
}


def collection_of(value):
    others = {"PodGroup": POD_GROUPS[0]}
    return others.get(value["kind"]) or path_of(Kind(value["kind"]))


class ApiServer:
    """It has the methods of `Api`. `bind_errors` are raised by the next binds, one each.

    A dry run of a bind fails for the pods that are `barred`.
    """

    def __init__(self, *objects):
        self.objects, self._history = defaultdict(dict), defaultdict(list)
        self.events, self.bind_errors, self.binds = [], [], 0
        self.barred = set()
        self._version, self._changed = 0, asyncio.Event()
        self.put(*objects)

    def put(self, *objects):
        for each in deepcopy(objects):
            metadata = each["metadata"]
            metadata.setdefault("uid", f"uid-{metadata['name']}")
            if each["kind"] in NAMESPACED:
                metadata.setdefault("namespace", "default")
            if each["kind"] == Kind.POD:
                each.setdefault("status", {"phase": "Pending"})
            self.objects[collection_of(each)][metadata["name"]] = each
            self._announce("MODIFIED", each)

    def delete_pod(self, name):
        self._announce("DELETED", self.objects[PODS].pop(name))

    def pod(self, name):
        return self.objects[PODS][name]

    async def get(self, path, **_):
        listed = {"metadata": {"resourceVersion": str(len(self._history[path]))}}
        return decode(json.encode({**listed, "items": [*self.objects[path].values()]}))

    async def find(self, path):
        return self.objects[PODS].get(path.rpartition("/")[2])

    async def lines(self, path, query, seconds, connected):
        connected()
        sent = int(query["resourceVersion"])
        while True:
            while sent < len(self._history[path]):
                sent += 1
                yield self._history[path][sent - 1]
            await self._changed.wait()

    async def create(self, path, body):
        if not path.endswith("/binding"):
            self.events.append((body["regarding"]["name"], body["reason"]))
            return
        self.binds += 1
        if self.bind_errors:
            raise self.bind_errors.pop(0)
        pod = self.pod(body["metadata"]["name"])
        if "nodeName" in pod["spec"]:
            raise ApiError("it is bound already", 409)
        pod["spec"]["nodeName"] = body["target"]["name"]
        pod["metadata"]["annotations"] |= body["metadata"].get("annotations", {})
        pod["status"].pop("conditions", None)
        self.put(pod)

    async def call(self, method, path, body, **_):
        if path.endswith("/eviction"):
            pod = self.pod(body["metadata"]["name"])
            self.put(
                {**pod, "metadata": pod["metadata"] | {"deletionTimestamp": "2030-01-01T00:00:00Z"}}
            )
        elif path.endswith("/binding") and body["metadata"]["name"] in self.barred:
            raise ApiError("denied", 403)
        elif path.endswith("/status"):
            pod = self.pod(path.split("/")[-2])
            self.put({**pod, "status": pod["status"] | body["status"]})

    def _announce(self, kind, value):
        self._version += 1
        value["metadata"]["resourceVersion"] = str(self._version)
        event = json.encode({"type": kind, "object": value})
        self._history[collection_of(value)].append(event)
        self._changed.set()
        self._changed = asyncio.Event()
