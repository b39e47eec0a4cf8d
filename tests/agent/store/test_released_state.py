"""State that a release stored opens whole. The files here only grow; a new schema gets new ones."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from corelot.agent.api.status_document import status_document
from corelot.agent.state.after_restart import recover
from corelot.agent.store.state_store import Store
from corelot.formats.text.struct_codec import encode
from tests.support.machines import even
from tests.support.stored_shape import JOURNALS, stored_shape

HERE = Path(__file__).parent


def restore(fixture, path):
    """Make the file, and return its values by row."""
    with closing(sqlite3.connect(path)) as database:
        database.executescript((HERE / fixture).read_text())
        rows = {key: json.loads(text) for key, text in database.execute("SELECT * FROM machine")}
        for name, instance, granted in database.execute("SELECT * FROM instances"):
            rows[name] = [json.loads(instance), granted and json.loads(granted)]
    return rows


def cut_to(found, written):
    """Leave out the fields that are newer than the fixture."""
    if isinstance(found, dict) and isinstance(written, dict):
        return {key: cut_to(found[key], written[key]) for key in found if key in written}
    if isinstance(found, list) and isinstance(written, list):
        return [cut_to(*pair) for pair in zip(found, written, strict=True)]
    return found


@pytest.mark.parametrize("fixture", ["schema_1.sql", "schema_1_every_field.sql"])
def test_nothing_is_lost_on_opening(tmp_path, fixture):
    written = restore(fixture, tmp_path / "db")
    with closing(Store(tmp_path / "db")) as store:
        stored = store.load()
        found = {"header": stored.header, "cgroups": stored.cgroups}
        found |= {
            name: [each, stored.allocations.get(name)] for name, each in stored.instances.items()
        }
        for name, kind in JOURNALS.items():
            journal = store.undo_journal(name, "boot", kind)
            found[name] = {"boot": "boot", "originals": dict(journal)}
    assert cut_to(json.loads(encode(found)), written) == written


def test_the_work_of_schema_1_is_adopted(tmp_path):
    restore("schema_1.sql", tmp_path / "db")
    with closing(Store(tmp_path / "db")) as store:
        stored = store.load()
    state = recover(stored, stored.header.settings, even(), node="n", boot=stored.header.boot)
    db = status_document(state, {})["placed"]["db.0"]
    assert (db["cpus"], db["pid"], db["state"]) == ("1,9", 100, "running")


def test_a_file_that_the_first_release_wrote_opens_whole(tmp_path):
    """That release's agent ran these workloads on two CPUs, and was then told to end."""
    path = tmp_path / "state.db"
    path.write_bytes(gzip.decompress((HERE / "state_c809895.db.gz").read_bytes()))
    with closing(Store(path)) as store:
        stored = store.load()
    settings, machine = stored.header.settings, even(nodes=1, cores=2, threads=1)
    state = recover(stored, settings, machine, node="n", boot=stored.header.boot)
    status = status_document(state, {})
    assert {name: (each["cpus"], each["pid"]) for name, each in status["placed"].items()} == {
        "db.0": ("0", 13175),
        "web.0": ("1", 13176),
        "web.1": ("1", 13178),
        "batch.0": ("1", 13179),
        "failed.0": ("", None),
    }
    assert status["placed"]["failed.0"]["exit_status"] == 3
    assert stored.instances["waiting.0"].workload.priority == -1
    assert stored.instances["db.0"].workload.launch.env == {"MODE": "primary"}
    assert (settings.node_config.reserved_memory, settings.attributes.labels) == (
        2**30,
        {"rack": "a"},
    )


def test_no_stored_field_changes_its_type_or_default():
    listed, actual = set((HERE / "stored_shape.txt").read_text().splitlines()), set(stored_shape())
    assert listed - actual == set(), "this would misread stored state; migrate it"
    assert actual - listed == set(), "give a new field a default, and add it to stored_shape.txt"
