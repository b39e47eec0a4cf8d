from unittest.mock import Mock

from corelot.advise.interference.harm import Reading, Resource, Signal
from corelot.advise.interference.trial import Cause, Suspect
from corelot.advise.usage import Sample, Usage
from corelot.agent.features import interference
from corelot.agent.latency.watched_service import WatchedService


def test_a_writer_is_measured_while_its_service_sleeps_so_that_its_cap_can_rise(monkeypatch):
    writer, service = Suspect("backup.0", Resource.DISK), WatchedService(None)
    cause = Cause(writer, Signal.STALLS, Reading(), Reading(), pairs=10)
    service.monitor.throttles.add([cause], {writer: 1e9})
    feature = interference.InterferenceFeature(Mock(), "boot")
    feature._controller, feature._services = Mock(), {"db.0": service}
    monkeypatch.setattr(interference, "disk_bytes", Mock(side_effect=[0, 30_000_000]))
    sample = Sample(time=1, instances={"backup.0": Usage(0.01)})
    feature._rates_of(["backup.0"], sample, 1)
    assert feature._rates_of(["backup.0"], sample, 1) == {writer: 30_000_000}
