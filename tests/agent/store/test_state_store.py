import sqlite3
from contextlib import closing

import pytest

from corelot.agent.home import Home
from corelot.agent.state import transitions
from corelot.agent.store.database import SCHEMA_VERSION, StoreError
from corelot.agent.store.open_or_recover import open_store
from corelot.agent.store.state_store import Store, header_of
from corelot.model.quantity import GIB
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.machines import dedicated, request


def test_what_is_saved_is_loaded_in_the_order_of_submission(tmp_path):
    state = running(
        workload("z", dedicated(2, numa="bind", memory=GIB), 2), workload("a", request(pool="p"))
    )
    with closing(Store(tmp_path / "db")) as store:
        store.save(state)
        state, _ = transitions.stop(state, ["z.0"])
        store.save(state)
    with closing(Store(tmp_path / "db")) as store:
        stored = store.load()
    assert list(stored.instances.items()) == list(state.instances.items())
    assert (stored.allocations, stored.header) == (state.node_state.allocations, header_of(state))


def test_a_newer_schema_is_refused_untouched(tmp_path):
    home = Home(tmp_path)
    with closing(sqlite3.connect(home.state)) as database:
        database.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    before = home.state.read_bytes()
    with pytest.raises(StoreError, match="upgrade corelot"):
        open_store(home)
    assert home.state.read_bytes() == before
