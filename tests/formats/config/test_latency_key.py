import pytest

from corelot.formats.config.workloads import read_workload
from corelot.model.errors import InputError
from corelot.model.workload import LatencyTarget

PAGE, PROBE = "http://127.0.0.1:9100/metrics", "redis://localhost"


def read(qos="shared", **latency):
    return read_workload({"name": "db", "qos": qos, "latency": latency}).latency


def test_a_target_has_a_histogram_or_a_probe():
    assert read(target="2ms", metrics=PAGE, histogram="t_bucket") == LatencyTarget(
        seconds=0.002, metrics=PAGE, histogram="t"
    )
    assert read(target="500 µs", quantile="0.999", probe=PROBE) == LatencyTarget(
        seconds=0.0005, quantile=0.999, probe=PROBE
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": None}, "'target' is missing"),
        ({"target": "2"}, "latency.target: '2' is not a time with a unit"),
        ({"target": "0ms"}, "out of range"),
        ({"target": "2s"}, "500ms at most"),
        ({"quantile": "99"}, "write p99 as 0.99"),
        ({"probe": None}, "nothing says where to measure it"),
        ({"probe": None, "metrics": PAGE}, "'histogram' is missing"),
        ({"probe": None, "metrics": PAGE, "histogram": 't{a="b"}'}, "without labels"),
        ({"metrics": PAGE}, "latency.metrics: there is a probe too"),
        ({"probe": "localhost:80"}, "is not an address"),
        ({"probe": "http://localhost:99999"}, "is not an address"),
        ({"probe": "http://a..b"}, "is not an address"),
        ({"probe": "http://localhost/a\r\nb"}, "is not an address"),
        ({"probe": "https://localhost"}, "one of http://, redis://, tcp://"),
        ({"probe": "tcp://localhost"}, "has no port"),
        ({"probe": "redis://:secret@localhost"}, "may hold no user or password"),
        ({"qos": "reclaimed"}, "reclaimed work yields to all else"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(InputError, match=message) as raised:
        read(**{"target": "2ms", "probe": PROBE, **keys})
    assert "secret" not in str(raised.value)
