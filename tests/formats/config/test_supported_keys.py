import pytest

from corelot.formats.config import workloads
from corelot.formats.config.supported_keys import LINUX, PODS, UNITS, WINDOWS
from corelot.formats.config.workloads import KEYS, keys_set_in, read_workload
from corelot.formats.text.fields import FieldError
from corelot.model.workload import Workload


def test_linux_supports_every_key_and_nobody_one_that_does_not_exist():
    assert LINUX.keys == KEYS.keys()
    for each in (UNITS, WINDOWS, PODS):
        assert each.keys | each.refusals.keys() <= KEYS.keys()


def test_every_key_fills_a_field_so_that_none_escapes_the_check():
    fields = {
        field for part in workloads._parts(Workload(name="")) for field in part.__struct_fields__
    }
    assert {workloads._FIELD_OF.get(key, key) for key in KEYS} <= fields


def test_only_keys_that_differ_from_their_default_count():
    written = {"name": "a", "cpu": "1", "lend": "false", "near": "eth0", "user": "me"}
    assert keys_set_in(read_workload(written)) == ["name", "cpu", "user", "near"]


@pytest.mark.parametrize("supported", [LINUX, UNITS, WINDOWS, PODS])
def test_a_new_key_is_refused_until_an_enforcer_declares_it(supported):
    with pytest.raises(FieldError, match=r"^new_key: "):
        supported.check(["cpu", "new_key"])
