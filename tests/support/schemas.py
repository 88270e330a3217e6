"""Holds JSON output to the schemas that ship with the package."""

import json
from pathlib import Path

import jsonschema

import markpatch


def _closed(schema):
    """Users' copies must allow new keys; ours may not print one that the schema leaves out."""
    if not isinstance(schema, dict):
        return schema
    closed = {key: _closed(value) for key, value in schema.items()}
    return closed | {"additionalProperties": False} if schema.get("type") == "object" else closed


def validated(name, text):
    """Parse JSON output, check it against the schema of this name, and return it."""
    document = json.loads(text)
    schema = json.loads((Path(markpatch.__file__).parent / "schemas" / f"{name}.json").read_text())
    jsonschema.validate(document, _closed(schema))
    return document
