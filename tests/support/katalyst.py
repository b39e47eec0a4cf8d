"""Advice as an outside advisor writes it, and an advisor that says what a test tells it to."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from corelot.agent.katalyst.checkpoint import made_up_identities
from corelot.agent.katalyst.codec import decode, encode
from corelot.agent.katalyst.messages import (
    AdviceRequest,
    AdviceResponse,
    CalculationEntries,
    CalculationInfo,
    Checkpoint,
    ContainerMetadata,
    NumaBlocks,
    RemovePodRequest,
    WireBlock,
)


def reported(state):
    return state, made_up_identities(state)


def entry(owner, *blocks):
    """Each block is an id, a size and, unless that is -1, a NUMA key."""
    by_node = {}
    for name, size, *node in blocks:
        on_node = by_node.setdefault(node[0] if node else -1, NumaBlocks())
        on_node.blocks.append(WireBlock(size=size, id=name))
    return CalculationInfo(owner, by_node)


def pool(name, *blocks):
    return {name: CalculationEntries({"": entry(name, *blocks)})}


def pod(uid, owner, *blocks):
    return {uid: CalculationEntries({"main": entry(owner, *blocks)})}


def response(*groups, **more):
    """A later group replaces an earlier one with the same key."""
    return AdviceResponse({key: each for group in groups for key, each in group.items()}, **more)


def sizes(advice, key, part=""):
    by_node = advice.entries[key].entries[part].by_node
    return {node: sum(block.size for block in each.blocks) for node, each in by_node.items()}


def block_ids(advice, key, part=""):
    by_node = advice.entries[key].entries[part].by_node
    return {block.id for each in by_node.values() for block in each.blocks}


def checkpoint_at(socket):
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        call = channel.unary_unary("/cpuadvisor.CPUPlugin/GetCheckpoint")
        return decode(Checkpoint, call(b"", timeout=20))


class ScriptedAdvisor:
    """It answers GetAdvice, or feeds the stream, with what `say` is given. Until then it stalls.

    It shares none of corelot's gRPC code, and has the paths of the methods written out.
    """

    def __init__(self, socket, *, get_advice, refuse=()):
        self.calls, self.metadata = [], {}
        self._script, self._refuse = queue.Queue(), list(refuse)
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods = {
            "AddContainer": unary(self._noting("AddContainer", ContainerMetadata)),
            "RemovePod": unary(self._noting("RemovePod", RemovePodRequest)),
            "ListAndWatch": stream(self._list_and_watch),
            **({"GetAdvice": unary(self._get_advice)} if get_advice else {}),
        }
        routes = grpc.method_handlers_generic_handler("cpuadvisor.CPUAdvisor", methods)
        self._threads = ThreadPoolExecutor(8)
        self._server = grpc.server(self._threads, [routes])
        self._server.add_insecure_port(f"unix:{socket}")

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._threads.shutdown()

    def say(self, advice):
        self._script.put(advice if isinstance(advice, bytes) else encode(advice))

    def received(self, method):
        return [request for name, request in self.calls if name == method]

    def _noting(self, method, kind):
        def handle(data, context):
            self.calls.append((method, decode(kind, data)))
            self.metadata = dict(context.invocation_metadata())
            if method in self._refuse:
                self._refuse.remove(method)
                context.abort(grpc.StatusCode.INTERNAL, "not now")
            return b""

        return handle

    def _get_advice(self, data, context):
        self._noting("GetAdvice", AdviceRequest)(data, context)
        return next(self._lines(context), b"")

    def _list_and_watch(self, _, context):
        self.calls.append(("ListAndWatch", None))
        return self._lines(context)

    def _lines(self, context):
        while context.is_active():
            with suppress(queue.Empty):
                yield self._script.get(timeout=0.01)
