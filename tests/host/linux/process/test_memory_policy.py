"""Kernels and containers that do not give what is asked. The guest tests show the real call."""

import errno

import pytest

from corelot.host.linux.process import pre_exec


def place(monkeypatch, answers, *memory):
    """Return the modes that were tried."""
    tried = []
    monkeypatch.setattr(
        pre_exec, "_set_mempolicy", lambda mode, _: tried.append(mode) or answers.pop(0)
    )
    pre_exec._place_memory(*memory)
    return tried


def test_where_the_call_is_forbidden_only_a_named_policy_fails(monkeypatch):
    assert place(monkeypatch, [errno.EPERM], "bind", [0], False) == [2]
    with pytest.raises(PermissionError):
        place(monkeypatch, [errno.EPERM], "bind", [0], True)


def test_a_kernel_without_numa_is_no_failure(monkeypatch):
    assert place(monkeypatch, [errno.ENOSYS], "interleave", [0], True) == [3]


def test_an_older_kernel_prefers_one_node_of_several(monkeypatch):
    assert place(monkeypatch, [errno.EINVAL, 0], "preferred", [0, 1], True) == [5, 1]
