"""Messages to bytes and back.

protobuf gets its schema from the annotations of the messages, so there is no generated code to
keep in step with the installed runtime, and everything else works on typed values.
"""

from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto as Field,
    FileDescriptorProto,
)
from google.protobuf.message import DecodeError
from msgspec import Struct

from corelot.model.errors import CorelotError

M = TypeVar("M", bound=Struct)

_Signed: TypeAlias = Annotated[int, "int64"]
_SCALARS = {
    str: Field.TYPE_STRING,
    bytes: Field.TYPE_BYTES,
    bool: Field.TYPE_BOOL,
    int: Field.TYPE_UINT64,
    _Signed: Field.TYPE_INT64,
}


class BadMessageError(CorelotError):
    """Some bytes are not the message that was expected."""


class Codec:
    """Each field is `Annotated[type, number]`, or `Annotated[int, "int64", number]`."""

    def __init__(self, kinds: Iterable[type[Struct]]) -> None:
        self._fields = {kind: _fields_of(kind) for kind in kinds}
        file = FileDescriptorProto(name="corelot.proto", syntax="proto3")
        for kind, fields in self._fields.items():
            message = file.message_type.add(name=kind.__name__)
            for name, (of, number) in fields.items():
                _declare(message, name, _required(of), number)
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        self._classes = {
            kind: message_factory.GetMessageClass(pool.FindMessageTypeByName(kind.__name__))
            for kind in self._fields
        }

    def encode(self, message: Struct) -> bytes:
        built = self._classes[type(message)]()
        _fill(built, message)
        return bytes(built.SerializeToString(deterministic=True))

    def decode(self, kind: type[M], data: bytes) -> M:
        try:
            message: M = self._read(kind, self._classes[kind].FromString(data))
        except DecodeError:
            raise BadMessageError("the bytes are no message of this protocol") from None
        return message

    def _read(self, kind: Any, source: Any) -> Any:
        if kind in _SCALARS:
            return source
        if fields := self._fields.get(kind):
            return kind(*(self._field(of, source, name) for name, (of, _) in fields.items()))
        if not (arguments := get_args(kind)):
            return kind()
        if get_origin(kind) is list:
            return [self._read(arguments[0], each) for each in source]
        # Maps have no order.
        return {key: self._read(arguments[1], source[key]) for key in sorted(source)}

    def _field(self, kind: Any, source: Any, name: str) -> Any:
        if (required := _required(kind)) != kind and not source.HasField(name):
            return None
        return self._read(required, getattr(source, name))


def _fields_of(kind: type[Struct]) -> dict[str, tuple[Any, int]]:
    """Return the type and number of each field."""
    hints = {n: get_args(hint) for n, hint in get_type_hints(kind, include_extras=True).items()}
    return {name: (_Signed if more else of, number) for name, (of, *more, number) in hints.items()}


@cache
def _required(kind: Any) -> Any:
    """A message that may be absent is declared as `Message | None`."""
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def _fill(target: Any, message: Struct) -> None:
    for name in message.__struct_fields__:
        value = getattr(message, name)
        if isinstance(value, Struct):
            getattr(target, name).SetInParent()  # Go takes an absent message for nil.
            _fill(getattr(target, name), value)
        elif isinstance(value, list):
            for each in value:
                _fill(getattr(target, name).add(), each)
        elif isinstance(value, dict):
            for key, each in value.items():
                if isinstance(each, Struct):
                    _fill(getattr(target, name)[key], each)
                else:
                    getattr(target, name)[key] = each
        elif value is not None:
            setattr(target, name, value)


def _declare(message: DescriptorProto, name: str, kind: Any, number: int) -> None:
    field = message.field.add(name=name, number=number, label=Field.LABEL_OPTIONAL)
    if get_origin(kind) is dict:  # A map is a list of pairs.
        pair = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        pair.options.map_entry = True
        _declare(pair, "key", get_args(kind)[0], 1)
        _declare(pair, "value", get_args(kind)[1], 2)
        field.label, field.type = Field.LABEL_REPEATED, Field.TYPE_MESSAGE
        field.type_name = f".{message.name}.{pair.name}"
        return
    if get_origin(kind) is list:
        field.label, kind = Field.LABEL_REPEATED, get_args(kind)[0]
    if kind in _SCALARS:
        field.type = _SCALARS[kind]
    else:
        field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind.__name__}"
