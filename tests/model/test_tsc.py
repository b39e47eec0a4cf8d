import json

import pytest
from hypothesis import given, strategies as st

from corelot.formats.config.vm_keys import read_rate
from corelot.model.errors import InputError
from corelot.model.tsc import Tsc, best_rate, diff_labels, format_rate
from tests.support.needs import shared

# Close together, so that they are often near each other's limits.
RATES = st.integers(2_399_000_000, 2_401_000_000) | st.sampled_from([2_000_000_000, 2_400_600_000])
HOSTS = st.builds(Tsc, RATES, st.booleans())


@pytest.fixture(scope="module")
def vectors():
    return json.loads(shared("vectors/tsc-labels.json").read_text())


def test_the_tolerance_is_that_of_the_vectors(vectors):
    for case in vectors["tolerance"]:
        assert Tsc(case["node_hz"]).tolerance == case["tolerance_hz"]


def test_the_label_diff_is_that_of_the_vectors(vectors):
    for case in vectors["label_diff"]:
        host = Tsc(case["node_hz"], case["scalable"])
        found = diff_labels(host, case["in_use"], case["on_node"])
        assert found == (set(case["add"]), set(case["remove_strict"])), case["name"]


def test_a_vm_starts_only_where_both_kubevirt_and_qemu_let_it(vectors):
    for case in vectors["hypervisor"]:
        host, rate = Tsc(case["node_hz"], case["scalable"]), case["vm_hz"]
        assert host.fits(rate) == case["kubevirt_fits"], case
        assert host.starts(rate) == (case["kubevirt_fits"] and case["qemu_starts"]), case


def test_the_limits_are_inclusive_and_come_from_the_node():
    fixed, scalable = Tsc(2_400_000_000), Tsc(2_400_000_000, True)
    rates = 2_399_399_999, 2_399_400_000, 2_400_600_000, 2_400_600_001
    assert [fixed.fits(rate) for rate in rates] == [False, True, True, False]
    assert [scalable.fits(rate) for rate in rates] == [True, True, True, False]


def test_a_scalable_node_loses_a_label_that_its_rate_has_fallen_below():
    diff = diff_labels(Tsc(2_000_000_000, True), [2_400_000_000], [2_400_000_000])
    assert diff == ({2_000_000_000}, {2_400_000_000})


@given(st.none() | HOSTS, st.lists(RATES), st.sets(RATES))
def test_a_label_diff_applied_twice_changes_nothing(host, in_use, on_node):
    def applied(labels):
        diff = diff_labels(host, in_use, labels)
        return (labels | diff.add) - diff.remove

    once = applied(on_node)
    assert applied(once) == once
    assert all(host.fits(rate) for rate in once)


@given(st.lists(HOSTS, max_size=8))
def test_the_best_rate_is_the_lowest_of_those_that_most_hosts_give(hosts):
    rates = {host.hz // 1000 * 1000 for host in hosts}
    ranked = sorted(rates, key=lambda rate: (-sum(host.fits(rate) for host in hosts), rate))
    assert best_rate(hosts) == next(iter(ranked), None)


@pytest.mark.parametrize(
    "written", ["2400001000", "2_400_001_000", "2.400001GHz", "2400.001 MHz", "2.400001e9"]
)
def test_a_rate_is_read_exactly(written):
    assert read_rate(written) == 2_400_001_000
    assert read_rate(format_rate(2_400_001_000)) == 2_400_001_000


@pytest.mark.parametrize("written", ["0", "-1", "2.4", "fast", "2400GHz", "2.4G"])
def test_what_is_no_rate_is_refused(written):
    with pytest.raises(InputError, match="write one like"):
        read_rate(written)
