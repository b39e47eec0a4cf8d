"""Label selectors, and a way to try thousands of them at once."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeAlias, TypeVar

from corelot.model.node_constraints import Operator, Requirement

T = TypeVar("T")
Labels: TypeAlias = Mapping[str, str]
Selector: TypeAlias = tuple[Requirement, ...]
"""All must hold, so an empty one matches everything."""


def selects(selector: Selector, labels: Labels) -> bool:
    return all(each.holds_for(labels.get(each.key or "")) for each in selector)


def fixed_labels(selector: Selector) -> dict[str, str]:
    """Return the labels that everything it selects has."""
    return {
        each.key: each.values[0]
        for each in selector
        if each.key and each.operator is Operator.IN and len(each.values) == 1
    }


class SelectorIndex(Generic[T]):
    """Finds what selects a set of labels. Selectors are filed under the labels that they fix."""

    def __init__(self) -> None:
        self._filed: dict[tuple[str, ...], dict[tuple[str | None, ...], list[tuple[Selector, T]]]]
        self._filed = {}

    def add(self, selector: Selector, subject: T) -> None:
        fixed = fixed_labels(selector)
        by_values = self._filed.setdefault(tuple(fixed), {})
        by_values.setdefault(tuple(fixed.values()), []).append((selector, subject))

    def selecting(self, labels: Labels) -> Iterator[T]:
        for keys, by_values in self._filed.items():
            for selector, subject in by_values.get(tuple(map(labels.get, keys)), ()):
                if selects(selector, labels):
                    yield subject
