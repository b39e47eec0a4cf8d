"""Read label selectors."""

from corelot.formats.config.workloads import read_labels
from corelot.formats.kubernetes.fields import one_of, optional, required
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value
from corelot.model.node_constraints import Operator, Requirement
from corelot.model.selectors import Labels, Selector


def read_requirement(value: Value) -> Requirement:
    key = required(value, "key", fields.word, "app")
    operator = Operator(required(value, "operator", one_of(*map(str, Operator)), "In"))
    listed = optional(value, "values", fields.list_of(fields.text_or_empty), ())
    if operator in (Operator.IN, Operator.NOT_IN) and not listed:
        raise FieldError(f"{operator} needs values; add a line like `values: [web]`")
    return Requirement(key, operator, listed)


def read_selector(value: Value) -> Selector:
    expressions = optional(value, "matchExpressions", fields.list_of(read_requirement), ())
    return selector_of(optional(value, "matchLabels", read_labels, {})) + expressions


def selector_of(labels: Labels) -> Selector:
    return tuple(Requirement(key, Operator.IN, (value,)) for key, value in sorted(labels.items()))
