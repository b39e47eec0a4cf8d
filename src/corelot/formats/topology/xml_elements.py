"""XML as elements that know their line, parsed with limits and without entities."""

from __future__ import annotations

from dataclasses import dataclass, field
from xml.parsers import expat

from corelot.model.errors import InputError

MAX_ELEMENTS = 300_000  # hwloc writes about 6 for each CPU.


@dataclass(slots=True)
class Element:
    """An XML element that knows its line."""

    tag: str
    attributes: dict[str, str]
    line: int
    children: list[Element] = field(default_factory=list)
    text: list[str] = field(default_factory=list)

    def required(self, attribute: str) -> str:
        if attribute not in self.attributes:
            raise InputError(f"<{self.tag}> has no {attribute}")
        return self.attributes[attribute]

    def tagged(self, tag: str) -> list[Element]:
        return [child for child in self.children if child.tag == tag]


def parse_elements(text: str, name: str, remedy: str) -> list[Element]:
    """Return every element in the order of the document, so the root first."""
    parser = expat.ParserCreate()
    parser.buffer_text = True
    elements: list[Element] = []
    unclosed: list[Element] = []

    def refusal(cause: str) -> InputError:
        return InputError(f"{name}:{parser.CurrentLineNumber}: {cause}; {remedy}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(elements) == MAX_ELEMENTS:
            raise refusal(f"there are more than {MAX_ELEMENTS:,} elements")
        element = Element(tag, attributes, parser.CurrentLineNumber)
        if unclosed:
            unclosed[-1].children.append(element)
        unclosed.append(element)
        elements.append(element)

    def refuse_declaration(*_: object) -> None:
        # Entities can name other files. They, and defaults for attributes, can also make a
        # small file expand without bound.
        raise refusal("entity and attribute declarations are not allowed")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: unclosed.pop()
    parser.CharacterDataHandler = lambda data: unclosed[-1].text.append(data)
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse_declaration
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise refusal(f"the XML is cut short or broken ({expat.ErrorString(error.code)})") from None
    return elements
