"""Profiles by time of day, in our files and from TimeOfDay objects."""

import json
import time
from datetime import datetime

import pytest

from corelot.formats.config.power import read_pool_profiles
from corelot.formats.config.schedule import period_at
from tests.cli.test_power import CLOCKED, pod, theirs

PROFILES = [{"name": "eco", "max": "1.5GHz"}, {"name": "mid", "max": "2GHz"}]
DB = {"name": "db", "qos": "dedicated", "cpu": 2, "whole_cores": True, "power": "performance"}


@pytest.fixture
def profiles_at(cli, monkeypatch):
    def look(moment, *documents):
        monkeypatch.setattr(time, "time", datetime.fromisoformat(moment).timestamp)
        nodes = json.loads(cli("power", *documents, "--json").out)["nodes"]
        return {
            name: {each["pool"]: each["profile"] for each in node["pools"] if each["profile"]}
            for name, node in nodes.items()
        }

    return look


def scheduled(*periods, **keys):
    node = {"name": "a", "machine": CLOCKED, "power": {"schedule": periods, **keys}}
    return {"power_profiles": PROFILES, "nodes": [node], "workloads": [DB]}


@pytest.mark.parametrize(
    ("utc", "since"),
    [
        ("2026-01-10 00:00", "22:00"),
        ("2026-01-10 01:30", "02:30"),
        # 02:00 becomes 03:00.
        ("2026-03-29 00:59:59", "22:00"),
        ("2026-03-29 01:00", "02:30"),
        ("2026-03-29 01:10", "03:10"),
        ("2026-03-29 01:45", "03:10"),
        # 03:00 becomes 02:00.
        ("2026-10-25 00:29", "22:00"),
        ("2026-10-25 00:30", "02:30"),
        ("2026-10-25 01:00", "02:30"),
        ("2026-10-25 02:09", "02:30"),
        ("2026-10-25 02:10", "03:10"),
    ],
)
@pytest.mark.parametrize("zone", [{"time_zone": "Europe/Berlin"}, {}], ids=["named", "local"])
def test_summer_time_neither_loses_nor_repeats_a_period(utc, since, zone, monkeypatch, request):
    request.addfinalizer(time.tzset)
    periods = [{"at": "22:00"}, {"at": "2:30"}, {"at": "03:10"}]
    schedule = read_pool_profiles({"schedule": periods, **zone}).schedule
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3" if not zone else "UTC")
        time.tzset()
        assert period_at(schedule, datetime.fromisoformat(f"{utc}+00:00").timestamp()).time == since


def test_a_period_replaces_what_it_names_until_the_next(profiles_at):
    night = {"at": "20:00", "share": "eco", "workloads": {"db": "mid"}}
    files = scheduled(night, {"at": "08:00"}, share="mid", time_zone="Asia/Tokyo")
    assert profiles_at("2026-05-01 03:00+09:00", files) == {
        "a": {"share": "eco", "dedicated": "mid"}
    }
    usual = {"share": "mid", "dedicated": "performance"}
    assert profiles_at("2026-05-01 08:00+09:00", files) == {"a": usual}


def test_a_time_needs_no_quotes_in_yaml(cli, tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        f"nodes:\n- name: a\n  machine: {CLOCKED}\n  power:\n    schedule:\n    - at: 20:00\n"
    )
    assert "a: as scheduled from 20:00 until 20:00, local time" in cli("power", file).out


def test_a_time_of_day_changes_only_its_node_and_only_what_an_entry_names(profiles_at):
    pods = [{"labels": {"matchLabels": {"app": "db"}}, "target": "balance-power"}]
    entries = [
        {"time": "06:00", "powerProfile": "mid"},
        {"time": "12:00:30", "pods": pods},
        {"time": "18:00", "powerProfile": "eco"},
    ]
    labelled = pod("db", 2, "performance", nodeName="a")
    labelled["metadata"]["labels"] = {"app": "db"}
    documents = (
        {"power_profiles": PROFILES, "nodes": [{"name": n, "machine": CLOCKED} for n in "ab"]},
        theirs("PowerWorkload", "all", allCores=True, powerProfile="performance", reservedCPUs=[0]),
        theirs("TimeOfDay", "a", schedule=entries),
        labelled,
    )
    for moment, share in (("03:00", "eco"), ("06:00", "mid"), ("13:00", "mid"), ("23:59", "eco")):
        found = profiles_at(f"2026-05-01 {moment}+00:00", *documents)
        assert found == {
            "a": {"share": share, "dedicated": "balance-power"},
            "b": {"share": "performance"},
        }


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (scheduled({"at": "24:00"}), "schedule[0].at: '24:00' is not a time of day"),
        (scheduled({"at": "8:00"}, {"at": "08:00"}), "an earlier entry starts at 08:00 too"),
        (scheduled({"share": "eco"}), "'at' is missing"),
        (scheduled(), "it has no entry"),
        (scheduled({"at": "8:00"}, time_zone="Europe/Berln"), "Europe/Berlin"),
        (scheduled({"at": "8:00"}, time_zone="../etc"), "is not a time zone"),
        (scheduled({"at": "8:00"}, time_zone="utc"), "did you mean 'UTC'"),
        (scheduled({"at": "8:00"}, time_zone="UTC+2"), "and no offset"),
        (scheduled({"at": "1:00", "share": "eko"}, {"at": "1:01"}), "from 01:00, no profile is"),
        (scheduled({"at": "1:00", "workloads": {"db": "eko"}}), "from 01:00, no profile is"),
        (scheduled(*({"at": f"{n // 60}:{n % 60:02}"} for n in range(101))), "at most 100"),
    ],
)
def test_a_fault_in_any_period_is_refused_at_once(cli, files, cause):
    assert cause in cli("plan", files, status=2).err


def test_a_schedule_for_work_that_is_not_there_is_said(cli):
    said = cli("plan", scheduled({"at": "1:00", "workloads": {"bd": "eco"}})).err
    assert "the schedule names bd, which has no dedicated CPUs here" in said
