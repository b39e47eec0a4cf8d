from itertools import islice

from corelot.model.backoff import Backoff


def test_it_doubles_up_to_its_limit_and_never_overflows():
    assert list(islice(Backoff(0.25, 1.5).delays(), 5)) == [0.25, 0.5, 1, 1.5, 1.5]
    assert Backoff(0.25, 60).after(10**6) == 60
