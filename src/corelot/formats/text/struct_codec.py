"""Model values as the JSON that the agent stores."""

from typing import Any, TypeVar

import msgspec

from corelot.model.cpuset import CpuSet

T = TypeVar("T")


def encode(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=_write_set).decode()


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.json.decode(text, type=kind, dec_hook=_read_set)


def _write_set(value: object) -> str:
    if not isinstance(value, CpuSet):
        raise TypeError(f"cannot store a {type(value).__name__}")
    return str(value)


def _read_set(kind: type, value: Any) -> CpuSet:
    if kind is not CpuSet or not isinstance(value, str):
        raise TypeError(f"cannot read {value!r} as a {kind.__name__}")
    return CpuSet.parse(value)
