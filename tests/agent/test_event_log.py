"""The history is bounded, and is read whatever has happened to its files."""

import json

import pytest

from corelot.agent import event_log
from corelot.agent.home import Home
from corelot.agent.state.events import Event, Kind
from corelot.cli.commands.events import History


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return Home(tmp_path / "home")


def test_a_flood_of_pauses_is_bounded_and_pushes_out_no_apply(home):
    event_log.append(home, [Event("db.0", Kind.APPLY, "created")])
    for _ in range(100):
        event_log.append(home, [Event("job.0", Kind.PAUSE, "x" * 900)] * 100)
    assert sum(path.stat().st_size for path in home.path.iterdir()) < 5 << 20
    assert History(home).read()[0]["kind"] == "apply"


def test_a_reader_gets_each_event_once_and_passes_over_damage(home):
    history = History(home)
    event_log.append(home, [Event("db.0", Kind.START, "first")])
    assert [each["message"] for each in history.read()] == ["first"]
    with home.events.open("ab") as file:
        file.write(b'\x00\xff\n[]\n{"time": "x"}\n')
    event_log.append(home, [Event("db.0", Kind.EXIT, "second")])
    assert [each["message"] for each in history.read()] == ["second"]


@pytest.mark.parametrize(
    ("since", "count"), [("1h", 1), ("2d", 1), ("2020-01-01", 2), ("2020-06-01 13:00", 1)]
)
def test_since(home, cli, since, count):
    old = {"time": "2020-05-04T10:00:00Z", "instance": "db.0", "kind": "start", "message": ""}
    home.events.write_text(json.dumps(old) + "\n")
    event_log.append(home, [Event("db.0", Kind.EXIT, ""), Event("web.0", Kind.EXIT, "")])
    assert len(json.loads(cli("events", "db", "--since", since, "--json").out)["events"]) == count


def test_bad_input(home, cli):
    event_log.append(home, [Event("web.0", Kind.EXIT, "")])
    assert "neither a duration nor a time" in cli("events", "--since", "10", status=2).err
    assert "web" in cli("events", "wbe", status=2).err
