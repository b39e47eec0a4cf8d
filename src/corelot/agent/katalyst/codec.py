"""The protocol's messages to bytes and back."""

from corelot.agent.katalyst.messages import Message
from corelot.daemon.protobuf import BadMessageError, Codec

__all__ = ["BadMessageError", "decode", "encode"]

_codec = Codec(Message.__subclasses__())
encode, decode = _codec.encode, _codec.decode
