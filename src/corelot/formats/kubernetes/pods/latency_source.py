"""The source of a pod's latency, which may only be the pod itself.

The node agent reaches addresses that a pod's owner may not, so it asks no other for them.
"""

from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from msgspec.structs import replace

from corelot.formats.text.fields import FieldError
from corelot.model.workload import LatencyTarget

_ITSELF = ("localhost", "127.0.0.1", "::1")
ONLY_ITSELF = "a pod's source can only be the pod itself; write localhost for its address"


def check_host(latency: LatencyTarget) -> None:
    """Whether an IP address is the pod's own shows only once it runs."""
    with suppress(ValueError):
        if (host := _host(latency)) in _ITSELF or ip_address(host):
            return
    raise FieldError(ONLY_ITSELF, "latency")


def is_own(latency: LatencyTarget, addresses: Sequence[str]) -> bool:
    return _host(latency) in (*_ITSELF, *addresses)


def at_own_address(latency: LatencyTarget, addresses: Sequence[str]) -> LatencyTarget | None:
    """Return None while the pod has no address, or if the source is another's."""
    if not addresses or not is_own(latency, addresses):
        return None
    url = urlsplit(latency.probe or latency.metrics)
    host = url.hostname if url.hostname in addresses else addresses[0]
    place = (f"[{host}]" if ":" in str(host) else str(host)) + f":{url.port}" * bool(url.port)
    return replace(
        latency, **{"probe" if latency.probe else "metrics": url._replace(netloc=place).geturl()}
    )


def _host(latency: LatencyTarget) -> str:
    return urlsplit(latency.probe or latency.metrics).hostname or ""
