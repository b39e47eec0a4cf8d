"""The scheduler's metrics. Counters start anew with each term as the leader."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from corelot.kube.scheduler.scheduler import Scheduler


def exposition(scheduler: Scheduler | None) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Scheduler(scheduler))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Scheduler(Collector):
    def __init__(self, scheduler: Scheduler | None) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "corelot_scheduler_leading", "1 while it leads.", bool(self._scheduler)
        )
        if not (scheduler := self._scheduler):
            return
        yield GaugeMetricFamily(
            "corelot_scheduler_nodes", "Nodes known.", len(scheduler.cache.nodes)
        )
        yield GaugeMetricFamily(
            "corelot_scheduler_waiting", "Pods with no node.", scheduler.waiting
        )
        binds = CounterMetricFamily("corelot_scheduler_binds", "Binds.", labels=["outcome"])
        for outcome in ("bound", "failed"):
            binds.add_metric([outcome], scheduler.binder.tally[outcome])
        yield binds
        tally = scheduler.runner.tally
        yield CounterMetricFamily("corelot_auction_rounds", "Rounds.", tally.rounds)
        yield GaugeMetricFamily("corelot_auction_seconds", "The last round.", tally.auction_seconds)
