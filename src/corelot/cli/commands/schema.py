"""`corelot schema`."""

from json import dumps

from corelot.cli.output import OK, JsonFlag
from corelot.formats.config.schema import file_schema


def schema(*, json: JsonFlag = False) -> int:
    """Print the JSON Schema of corelot's files, with which an editor completes and checks them.

    For example:

      corelot schema > corelot.schema.json
    """
    print(dumps(file_schema(), indent=2))
    return OK
