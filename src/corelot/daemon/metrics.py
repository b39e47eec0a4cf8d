"""Metrics as plain values, and their text for Prometheus."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Metric(NamedTuple):
    """A counter if its name ends in `_total`, and otherwise a gauge."""

    name: str
    """Without the prefix `corelot_`."""
    help: str
    value: float | Mapping[Any, float]
    """With labels, by the value of the one label or by a tuple of the values of several."""
    labels: tuple[str, ...] = ()


def exposition(metrics: Iterable[Metric]) -> bytes:
    """Return these and the figures of this process."""
    from prometheus_client import core, generate_latest, process_collector  # Only when scraped.

    families = list(process_collector.ProcessCollector(registry=None).collect())
    for name, text, value, labels in metrics:
        kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
        families.append(family := kind(f"corelot_{name}", text, labels=labels))
        for key, number in value.items() if isinstance(value, Mapping) else [((), value)]:
            family.add_metric(key if isinstance(key, tuple) else [str(key)], number)

    class Scrape:
        def collect(self) -> list[core.Metric]:
            return families

    return generate_latest(Scrape())
