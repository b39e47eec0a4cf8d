"""Against a made-up writer that uses all of its quota."""

import math

import pytest

from corelot.advise.interference.write_quota import INTERVAL_SECONDS, Counters, WriteQuota

RATE, NEW_PAGES, CACHED_PAGES = 4e7, 3e-9, 1e-10  # The last two are CPU seconds for a byte.


class Writer:
    def __init__(self):
        self.counters = Counters(0, 0, 0)
        self.quota = WriteQuota(NEW_PAGES, self.counters)

    def run(self, seconds, cost, rate=RATE):
        """Return the bytes that it wrote in a second, on average."""
        before = self.counters.written
        for _ in range(round(seconds / INTERVAL_SECONDS)):
            cpu = min(self.quota.cpus(self.counters, rate) or 1, 1) * INTERVAL_SECONDS
            time, total, written = self.counters
            self.counters = Counters(time + INTERVAL_SECONDS, total + cpu, written + cpu / cost)
        return (self.counters.written - before) / seconds


@pytest.mark.parametrize("cost", [NEW_PAGES * 5, NEW_PAGES, CACHED_PAGES])
def test_it_gets_its_rate_whatever_a_byte_costs(cost):
    writer = Writer()
    writer.run(5, cost)
    assert writer.run(5, cost) == pytest.approx(RATE, rel=0.05)


def test_it_makes_up_for_what_it_wrote_when_bytes_became_cheap():
    writer = Writer()
    rates = [writer.run(5, cost) for cost in [NEW_PAGES, CACHED_PAGES] * 5]
    assert RATE / 2 < min(rates) <= max(rates) < RATE * 1.05


@pytest.mark.parametrize("rate", [RATE / 20, RATE])
def test_it_is_not_held_back_while_it_only_computes(rate):
    writer = Writer()
    writer.run(5, NEW_PAGES, rate)
    writer.run(20, math.inf, rate)
    before = writer.counters.cpu
    writer.run(600, math.inf, rate)
    assert writer.counters.cpu - before == pytest.approx(600)
    assert writer.quota.cpus(writer.counters, rate) < 2.1
    assert writer.run(30, NEW_PAGES, rate) < 1.3 * rate


def test_it_owes_nothing_for_the_time_without_a_limit():
    writer = Writer()
    assert writer.run(1, NEW_PAGES, rate=None) > 8 * RATE
    assert writer.run(1, NEW_PAGES) == pytest.approx(RATE)


def test_bytes_that_vanish_and_return_with_a_reaped_child_hold_it_only_for_a_while():
    writer = Writer()
    for change in (1e12, -1e12, 1e12):
        writer.counters = writer.counters._replace(written=writer.counters.written + change)
        writer.run(0.1, NEW_PAGES)
    writer.run(20, NEW_PAGES)
    assert writer.run(5, NEW_PAGES) == pytest.approx(RATE, rel=0.05)
