"""Numbers, ids and masks, as several of the formats write them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from corelot.model.cpuset import MAX_ID, CpuSet
from corelot.model.errors import InputError

_NUMBER = re.compile(r"[0-9]{1,20}")
_MASK_WORD = re.compile(r"(?:0x)?([0-9a-fA-F]{0,8})")
_PCI_CLASS = re.compile(r"(?:0x)?([0-9a-fA-F]{4})(?:[0-9a-fA-F]{2})?")
_NAMESPACE = re.compile(r"(nvme[0-9]+)(?:c[0-9]+)?(n[0-9]+)")  # With multipath it has the `c`.
_BITS_PER_WORD = 32
_MOST_WORDS = 2 * (MAX_ID + 1) // _BITS_PER_WORD  # Leading zeros do no harm.


@contextmanager
def errors_at(place: str, remedy: str = "") -> Iterator[None]:
    """Put the place before the message of any InputError, and the remedy after it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}; {remedy}".removesuffix("; ")) from None


def parse_number(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{text[:40]!r} is not a whole number")
    return int(text)


def parse_id(text: str) -> int:
    """Read the number of a CPU or a NUMA node."""
    number = parse_number(text)
    if number > MAX_ID:
        raise InputError(f"id {number} is above the highest, {MAX_ID}")
    return number


def parse_pci_class(text: str) -> int:
    """Read the base class and subclass, without the programming interface that may follow."""
    if not (found := _PCI_CLASS.fullmatch(text)):
        raise InputError(f"{text[:40]!r} is not a PCI class such as 0x020000")
    return int(found[1], 16)


def namespace_names(name: str) -> list[str]:
    """Return the drive and the block device of an NVMe namespace; nothing for another name."""
    found = _NAMESPACE.fullmatch(name)
    return [found[1], found[1] + found[2]] if found else []


def parse_mask(text: str) -> CpuSet:
    """Read 32-bit hexadecimal words, highest first. hwloc adds `0x` and leaves zeros blank."""
    if text.count(",") >= _MOST_WORDS:
        raise InputError(f"the mask has ids above the highest, {MAX_ID}")
    mask = 0
    for word in text.split(","):
        found = _MASK_WORD.fullmatch(word)
        if not found:
            raise InputError(f"{text[:40]!r} is not a mask such as ff,0000ffff")
        mask = mask << _BITS_PER_WORD | int(found[1] or "0", 16)
        if mask.bit_length() > MAX_ID + 1:
            raise InputError(f"the mask has ids above the highest, {MAX_ID}")
    return CpuSet(mask)
