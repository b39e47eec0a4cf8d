"""YAML and JSON files as plain values, and the line on which a value stands."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from corelot.formats.text import sources
from corelot.formats.text.fields import FieldError, Step, Value, spell
from corelot.formats.text.json_tree import parse_json
from corelot.formats.text.limits import MAX_FILE_BYTES, MAX_VALUES, TOO_MANY_VALUES
from corelot.model.errors import InputError
from corelot.model.quantity import format_bytes

T = TypeVar("T")

_ENDINGS = ".yaml", ".yml", ".json"


@dataclass(frozen=True)
class Document:
    """One YAML or JSON document, and where it came from."""

    value: Value
    source: str
    folder: Path
    """What its paths are relative to."""
    line_of: Callable[[tuple[Step, ...]], int | None]

    def place(self, *path: Step) -> str:
        line = self.line_of(path)
        return self.source if line is None else f"{self.source}:{line}"

    def error(self, cause: str, *path: Step) -> InputError:
        where = [self.place(*path), spell(path)] if path else [self.place()]
        return InputError(": ".join([*where, cause]))

    def read(self, reader: Callable[[Value], T]) -> T:
        return self.check(lambda: reader(self.value))

    def check(self, step: Callable[[], T], *path: Step) -> T:
        """Run a step that reads the value at `path`, and give its complaint that place."""
        try:
            return step()
        except FieldError as error:
            raise self.error(error.cause, *path, *error.path) from None
        except InputError as error:
            raise self.error(str(error), *path) from None


def files_in(folder: str) -> list[str]:
    """Return the YAML and JSON files in a folder and below it, apart from hidden ones."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; check its permissions")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        manifests = (n for n in sorted(names) if n.lower().endswith(_ENDINGS) and n[0] != ".")
        found += [os.path.join(parent, name) for name in manifests]
    if not found:
        raise InputError(f"{folder}: no file in it ends in {', '.join(_ENDINGS)}; name the files")
    return found


def read_documents(file: str) -> list[Document]:
    """Return the documents of a file that are not empty. `-` is standard input."""
    source = sources.name_of(file)
    try:
        data = sources.load(file, MAX_FILE_BYTES)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}; name a YAML or JSON file") from None
    if data is None:
        raise InputError(f"{source}: larger than {format_bytes(MAX_FILE_BYTES)}; split it")
    # A pipe from the shell's <(...) has no folder of its own.
    piped = file == sources.STANDARD_INPUT or file.startswith(("/dev/", "/proc/"))
    return parse_documents(data, source, Path.cwd() if piped else Path(file).absolute().parent)


def parse_documents(data: bytes, source: str, folder: Path) -> list[Document]:
    try:
        text = sources.decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: not UTF-8 text; save the file as UTF-8") from None
    # Values take many times the memory of their text, so they are counted before they are made.
    if max(text.count("\n"), sum(map(text.count, ",[{"))) > MAX_VALUES:
        raise InputError(f"{source}: {TOO_MANY_VALUES}")
    if (found := parse_json(text, source)) is not None:  # It is many times faster than YAML.
        return [Document(tree.value, source, folder, tree.line_of) for tree in found]
    from corelot.formats.text.yaml_tree import parse_yaml

    trees = parse_yaml(text, source)
    return [Document(t.value, source, folder, t.line_of) for t in trees if t.value is not None]
