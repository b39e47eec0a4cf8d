"""Metrics as plain values, and their text for Prometheus."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple


class Histogram:
    """Counts durations in buckets."""

    def __init__(self, edges: Iterable[float]) -> None:
        self.edges = [*edges, math.inf]
        self.counts, self.sum = [0] * len(self.edges), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.edges, seconds)] += 1
        self.sum += seconds


class Metric(NamedTuple):
    """A number is a counter if the name ends in `_total`, and otherwise a gauge."""

    name: str
    """Without the prefix `corelot_`."""
    help: str
    value: float | Mapping[Any, float] | Histogram
    """With labels, by the value of the one label or by a tuple of the values of several."""
    labels: tuple[str, ...] = ()


def exposition(metrics: Iterable[Metric]) -> bytes:
    """Return these and the figures of this process."""
    from prometheus_client import core, generate_latest, process_collector  # Only when scraped.

    families = list(process_collector.ProcessCollector(registry=None).collect())
    for name, text, value, labels in metrics:
        if isinstance(value, Histogram):
            edges = (f"{edge:g}".replace("inf", "+Inf") for edge in value.edges)
            buckets = list(zip(edges, accumulate(value.counts), strict=True))
            families.append(core.HistogramMetricFamily(f"corelot_{name}", text, buckets, value.sum))
            continue
        kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
        families.append(family := kind(f"corelot_{name}", text, labels=labels))
        for key, number in value.items() if isinstance(value, Mapping) else [((), value)]:
            family.add_metric(key if isinstance(key, tuple) else [str(key)], number)

    class Scrape:
        def collect(self) -> list[core.Metric]:
            return families

    return generate_latest(Scrape())
