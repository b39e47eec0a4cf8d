"""The scheduler's metrics. Counters start anew with each term as the leader."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from corelot.kube.scheduler.scheduler import Term


def exposition(term: Term | None) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Scheduler(term))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Scheduler(Collector):
    def __init__(self, term: Term | None) -> None:
        self._term = term

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("corelot_scheduler_leading", "1 while it leads.", bool(self._term))
        if not (term := self._term):
            return
        yield GaugeMetricFamily("corelot_scheduler_nodes", "Nodes known.", len(term.cache.nodes))
        yield GaugeMetricFamily("corelot_scheduler_waiting", "Pods with no node.", term.waiting)
        binds = CounterMetricFamily("corelot_scheduler_binds", "Binds.", labels=["outcome"])
        for outcome in ("bound", "failed"):
            binds.add_metric([outcome], term.binder.tally[outcome])
        yield binds
        tally = term.runner.tally
        yield CounterMetricFamily("corelot_auction_rounds", "Rounds.", tally.rounds)
        yield GaugeMetricFamily("corelot_auction_seconds", "The last round.", tally.auction_seconds)
