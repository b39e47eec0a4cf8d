"""The part of docs/surface.txt that takes a running agent."""

import re
import socket

from tests.support.live import eventually
from tests.support.surface import json_keys, listed


def metrics_of(corelot):
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as reply:
        connection.connect(str(corelot.home / "agent.sock"))
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        text = reply.read().partition("\n\n")[2]
    return set(re.findall(r"^# TYPE (.*)", text, re.MULTILINE))


def test_json_keys_and_metrics(affinity):
    """Other keys come and go with the machine, so these are only looked for."""
    work = {"name": "web"}, {"name": "large", "cpu": 10_000}
    printed = {"apply": affinity.apply(*work, status=1)}
    eventually(lambda: "usage" in affinity.instance("web.0"))
    assert listed("metric") - metrics_of(affinity) == set()
    for command, *words in (
        ["status"],
        ["doctor"],
        ["events"],
        ["logs", "web"],
        ["why", "web"],
        ["stop", "web"],
    ):
        printed[command] = affinity.json(command, *words)
    printed["run"] = affinity.json("run", "true")
    printed["down"] = affinity.json("down")
    for command, document in printed.items():
        assert listed(f"json {command}")
        assert listed(f"json {command}") - json_keys(document) == set(), command
