from unittest.mock import Mock

import pytest

from corelot.cli.commands import why

LATENCY = {"target": 0.002, "quantile": 0.99, "current": 0.001, "last_edge": 0.008}
LATENCY |= {"history": [0.001], "met": True, "problem": ""}
TIMES = "running", "cpu_stall", "disk_stall", "memory_stall", "throttled"


@pytest.mark.parametrize(
    ("suffers", "latency", "headline"),
    [
        (False, None, "is doing well"),
        (False, LATENCY, "is doing well"),
        (False, LATENCY | {"met": False}, "has missed its target, but not for long"),
        (False, LATENCY | {"problem": "it is down"}, "is not stalled, but its latency is unknown"),
        (True, LATENCY | {"met": False}, "misses its latency target"),
        (True, None, "is stalled"),
    ],
)
def test_the_headline_claims_no_more_than_is_known(suffers, latency, headline, monkeypatch, capsys):
    client = Mock(**{"status.return_value": {"agent": {"enforcement": "cgroup"}}})
    client.request.return_value = {
        "instance": "db.0",
        "signal": "latency" if latency else "stalls",
        "suffers": suffers,
        "latency": latency,
        "time": dict.fromkeys(TIMES, 0.0),
        "causes": [],
        "cleared": [],
        "on_trial": False,
    }
    monkeypatch.setattr(why, "Client", lambda _: client)
    why.why("db")
    assert capsys.readouterr().out.splitlines()[0] == f"db.0 {headline}"
