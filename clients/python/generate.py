"""Writes src/vigil_client/types.py from docs/openapi.json. With --check it fails if that file is stale."""

import json
import keyword
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TARGET = HERE / "src/vigil_client/types.py"
DOCUMENT = json.loads((HERE / "../../docs/openapi.json").read_text())
SCHEMAS = DOCUMENT["components"]["schemas"]
OPERATIONS = [operation for path in DOCUMENT["paths"].values() for operation in path.values()]
SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
# Only the `vigil` command can hold up its end of these.
INTERNAL = {"foreground", "in_place", "acp", "wrap", "keep"}
# These make a launch a task.
QUEUED = {"queue", "after", "priority"}
HEAD = '''"""The types of the HTTP API, whose fields docs/openapi.json describes. generate.py writes this file.

`…Options` are the optional fields of a request's body, and `…Query` those of its query.
"""

# fmt: off
from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NotRequired, TypedDict

Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Duration = float | timedelta | str
"""Seconds, or text such as `90s`."""


class Base64(TypedDict):
    base64: str


Text = str | Base64
"""An argument, path or value in an answer. `decode` gives its bytes."""
'''

Schema = dict[str, Any]


def referent(schema: Schema) -> str:
    return str(schema.get("$ref", "")).rpartition("/")[2]


def annotation(schema: Schema, asked: bool = False) -> str:
    """The type of a value in an answer or, if it is `asked`, of one that the caller gives."""
    if name := referent(schema):
        if asked and name in ("Text", "Span"):
            return {"Text": "Argument", "Span": "Duration"}[name]
        is_named = name == "Text" or "properties" in SCHEMAS[name] or "enum" in SCHEMAS[name]
        return name if is_named else annotation(SCHEMAS[name], asked)
    if "enum" in schema:
        return f"Literal{json.dumps(schema['enum'])}"
    kind = schema.get("type")
    if choices := schema.get("oneOf") or (isinstance(kind, list) and [schema | {"type": one} for one in kind]):
        return " | ".join(dict.fromkeys(annotation(choice, asked) for choice in choices))
    if kind == "array":
        return f"{'Sequence' if asked else 'list'}[{annotation(schema['items'], asked)}]"
    if kind == "object":
        return f"{'Mapping' if asked else 'dict'}[str, {annotation(schema.get('additionalProperties') or {}, asked)}]"
    return SCALARS.get(str(kind), "Any")


def typed_dict(head: str, fields: dict[str, str]) -> str:
    assert not any(map(keyword.iskeyword, fields)), f"{head} has a field that Python cannot name"
    return f"\nclass {head}:\n" + "".join(f"    {name}: {kind}\n" for name, kind in fields.items()) + "\n"


def fields_of(schema: Schema) -> Iterator[tuple[str, Schema, bool]]:
    """Each field, and whether it is required."""
    for part in schema.get("allOf", []):
        yield from fields_of(SCHEMAS.get(referent(part), part))
    for name, field in schema.get("properties", {}).items():
        yield name, field, name in schema.get("required", [])


def definitions() -> Iterator[str]:
    bodies = json.dumps([operation.get("requestBody") for operation in OPERATIONS])
    durations: set[str] = set()
    others: set[str] = set()
    for name, schema in SCHEMAS.items():
        fields = list(fields_of(schema))
        if "enum" in schema:
            yield f"{name} = {annotation(schema)}\n"
        elif fields:
            kinds = {key: annotation(it) if needed else f"NotRequired[{annotation(it)}]" for key, it, needed in fields}
            yield typed_dict(f"{name}(TypedDict)", kinds)
        options = {key: annotation(field, asked=True) for key, field, needed in fields if not needed}
        if name == "Launch":
            queued = {key: kind for key, kind in options.items() if key in QUEUED}
            options = {key: kind for key, kind in options.items() if key not in INTERNAL | QUEUED}
        if options and f'/{name}"' in bodies:
            for key, kind in options.items():
                (durations if "Duration" in kind else others).add(key)
            yield typed_dict(f"{name}Options(TypedDict, total=False)", options)
    if queued:
        yield typed_dict("EnqueueOptions(LaunchOptions, total=False)", queued)
    assert not durations & others, "the client knows a duration by its name"
    for operation in OPERATIONS:
        query = [parameter for parameter in operation.get("parameters", []) if parameter["in"] == "query"]
        # The client counts a wait's time-out itself, across the daemon's restarts.
        query = [parameter for parameter in query if parameter["name"] != "timeout"]
        if query:
            name = operation["operationId"].title().replace("_", "")
            kinds = {parameter["name"]: annotation(parameter["schema"], asked=True) for parameter in query}
            yield typed_dict(f"{name}Query(TypedDict, total=False)", kinds)
    yield f"\nDURATIONS = frozenset({json.dumps(sorted(durations))})\n"


text = HEAD + "".join(definitions())
if "--check" not in sys.argv:
    TARGET.write_text(text)
elif TARGET.read_text() != text:
    sys.exit(f"{TARGET} is stale; run `npm run generate` in clients/typescript")
