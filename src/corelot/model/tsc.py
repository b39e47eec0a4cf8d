"""Which TSC rates a host can give a guest. Rates are whole Hz, and no float touches them."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

KHZ, MHZ = 1000, 1_000_000
RATES = range(1, KHZ << 31)  # KVM counts kHz in an int.
_PARTS_PER_TOLERANCE = 4000  # 250 PPM, which QEMU has built in.


class Tsc(Struct, frozen=True, omit_defaults=True):
    """A host's time-stamp counter."""

    hz: int
    scalable: bool = False
    """Whether it can show a guest a lower rate."""

    @property
    def tolerance(self) -> int:
        return self.hz // _PARTS_PER_TOLERANCE

    @property
    def span(self) -> range:
        """The rates that fit."""
        return range(1 if self.scalable else self.hz - self.tolerance, self.hz + self.tolerance + 1)

    def fits(self, rate: int) -> bool:
        return rate in self.span

    def starts(self, rate: int) -> bool:
        """QEMU cuts a rate to whole kHz, which at the low end can take it out of the span."""
        return rate in self.span and whole_khz(rate) in self.span

    def __str__(self) -> str:
        return f"{format_rate(self.hz)}, {'scalable' if self.scalable else 'not scalable'}"


class LabelDiff(NamedTuple):
    """The TSC rates to label a node with, and those to take off."""

    add: frozenset[int]
    """All that the node is to have, present or not."""
    remove: frozenset[int]


def whole_khz(rate: int) -> int:
    return rate - rate % KHZ or rate  # Below 1 kHz there is nothing to cut to.


def format_rate(rate: int) -> str:
    whole, rest = divmod(rate, MHZ)
    return f"{whole}.{rest:06}".rstrip("0").rstrip(".") + " MHz" if whole else f"{rate} Hz"


def best_rate(hosts: Iterable[Tsc]) -> int | None:
    """Return the hosts' own rate that most of them can give, and the lowest on a tie."""
    spans = [(whole_khz(host.hz), host.span) for host in hosts]
    starts, stops = sorted(s.start for _, s in spans), sorted(s.stop for _, s in spans)

    def hosted_by(rate: int) -> int:
        return bisect_left(starts, rate + 1) - bisect_left(stops, rate + 1)

    return max(sorted({own for own, _ in spans}), key=hosted_by, default=None)


def diff_labels(host: Tsc | None, in_use: Iterable[int], on_node: Iterable[int]) -> LabelDiff:
    """A node is labelled with its own rate and the rates in use that fit it, and with no other."""
    wanted = frozenset(filter(host.span.__contains__, [host.hz, *in_use])) if host else frozenset()
    return LabelDiff(wanted, frozenset(on_node) - wanted)
