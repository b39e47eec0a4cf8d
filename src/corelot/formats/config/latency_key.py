"""The key `latency`: a target for a service's requests, and where to measure them."""

import re
from collections.abc import Collection
from urllib.parse import urlsplit

from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.errors import InputError
from corelot.model.workload import PROBE_PORTS, LatencyTarget

_TIME = re.compile(rf"{json_schema.DECIMAL} ?(us|µs|μs|ms|s)")
_SECONDS = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0}
_SHORTEST, _LONGEST = 1e-5, 3600
_LONGEST_PROBED = 0.5  # A probe is given up after a second.
_METRIC = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]{0,199}")
_URL = re.compile(r"[!-~]{1,2000}")


@with_schema({"type": ["string"], "pattern": f"^{_TIME.pattern}$", "examples": ["2ms", "500us"]})
def _target(value: Value) -> float:
    written = fields.text(value).strip()
    if not (found := _TIME.fullmatch(written)):
        raise InputError(f"{written[:40]!r} is not a time with a unit; write one like 2ms or 500us")
    if not _SHORTEST <= (seconds := round(float(found[1]) * _SECONDS[found[2]], 9)) <= _LONGEST:
        raise InputError(f"{written[:40]} is out of range; give 10us to 3600s")
    return seconds


@with_schema({"type": ["number"], "minimum": 0.5, "maximum": 0.9999})
def _quantile(value: Value) -> float:
    written = fields.text(value).strip()
    if not re.fullmatch(json_schema.DECIMAL, written) or not 0.5 <= float(written) <= 0.9999:
        raise InputError(f"{written[:40]!r} is not from 0.5 to 0.9999; write p99 as 0.99")
    return float(written)


def _url(value: Value, schemes: Collection[str], example: str) -> str:
    written = fields.text(value).strip()
    if "@" in written.partition("://")[2].partition("/")[0]:
        raise InputError("`status` shows this address, so it may hold no user or password")
    try:
        url = urlsplit(written)
        is_sound = url.hostname and url.hostname.encode("idna") and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not _URL.fullmatch(written):
        raise InputError(f"{written[:60]!r} is not an address; write one like {example}")
    if url.scheme not in schemes:
        known = ", ".join(f"{scheme}://" for scheme in schemes)
        raise InputError(f"the address must begin with one of {known}")
    if url.scheme == "tcp" and not url.port:
        raise InputError("the address has no port; write one like tcp://127.0.0.1:5432")
    return written


@with_schema(json_schema.TEXT)
def _metrics(value: Value) -> str:
    return _url(value, ("http", "https"), "http://127.0.0.1:9100/metrics")


@with_schema(json_schema.TEXT)
def read_probe(value: Value) -> str:
    return _url(value, PROBE_PORTS, "http://127.0.0.1:8080/health")


@with_schema(json_schema.TEXT)
def _histogram(value: Value) -> str:
    if not _METRIC.fullmatch(written := fields.text(value).strip()):
        raise InputError(
            f"{written[:60]!r} is not the name of a metric; write it without labels, "
            "as in http_request_duration_seconds"
        )
    return written.removesuffix("_bucket")


_KEYS = {
    "target": ConfigKey(_target, "The time within which requests should be answered, as 2ms."),
    "quantile": ConfigKey(_quantile, "The share of requests that should be. Default 0.99."),
    "metrics": ConfigKey(_metrics, "The address of the service's Prometheus page."),
    "histogram": ConfigKey(_histogram, "The histogram of request times on that page."),
    "probe": ConfigKey(
        read_probe, "In place of those, an http://, redis:// or tcp:// address to time."
    ),
}


@with_schema(json_schema.table("Latency", _KEYS, "target"))
def read_latency(value: Value) -> LatencyTarget:
    found = fields.fields(value, _KEYS)
    seconds = fields.required(found, "target", "2ms")
    if "probe" in found:
        for key in found.keys() & {"metrics", "histogram"}:
            raise FieldError("there is a probe too; keep one source of latency", key)
        if seconds > _LONGEST_PROBED:
            raise FieldError("a probe's target can be 500ms at most; use a histogram", "target")
    elif not found.keys() & {"metrics", "histogram"}:
        raise FieldError(
            "nothing says where to measure it; add `probe`, or `metrics` and `histogram`"
        )
    else:
        fields.required(found, "metrics", "http://127.0.0.1:9100/metrics")
        fields.required(found, "histogram", "http_request_duration_seconds")
    del found["target"]
    return LatencyTarget(seconds=seconds, **found)
