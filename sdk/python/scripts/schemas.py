"""Renders OpenAPI schemas: responses as `models.py`, and request bodies as `params.py`."""

import keyword
import textwrap
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}

# The OpenAPI file names the data of these events only in prose.
EVENT_DATA = ["Change", "Exit", "Gap"]

# Request bodies without the fields that some method takes as arguments of their own.
PARTIAL_BODIES = {
    "BranchOptions": ("BranchSandbox", {"count"}),
    "BuildOptions": ("BuildTemplate", {"context", "dockerfile"}),
    "CommandOptions": ("RunCommand", {"argv", "command", "wait_s"}),
    "StartCommand": ("RunCommand", {"wait_s"}),
    "VolumeOptions": ("CreateVolume", {"name"}),
}

# A model's `repr` hides these, so that they stay out of logs.
SENSITIVE = {"env", "password", "secret", "token", "Credential.value", "PortUrl.url"}
SENSITIVE |= {"NewShare.code", "SignInCode.code"}


def identifier(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def docstring(text: str | None, indent: int) -> str:
    """An indented docstring with its newline, or nothing. Lines that are indented stay as is."""
    if not text:
        return ""
    width, margin = 94 - indent, " " * indent
    paragraphs = text.replace("\\", "\\\\").replace('"""', "'''").split("\n\n")
    body = "\n\n".join(it if "\n    " in it else textwrap.fill(it, width) for it in paragraphs)
    ending = "\n" if "\n" in body or body.endswith('"') else ""
    return textwrap.indent(f'"""{body}{ending}"""\n', margin)


def name_of(schema: Json) -> str:
    """The name of the schema that this one refers to, or else the empty string."""
    return str(schema.get("$ref", "")).rpartition("/")[2]


def references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "$ref" in node:
            yield name_of(node)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from references(child)


def operations(spec: Json) -> Iterator[tuple[str, str, Json]]:
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path, operation


class Schemas:
    def __init__(self, spec: Json) -> None:
        self._all: Json = spec["components"]["schemas"]

    def __getitem__(self, name: str) -> Json:
        schema: Json = self._all[name]
        return schema

    def is_class(self, name: str) -> bool:
        return bool(name) and ("properties" in self[name] or "allOf" in self[name])

    def classes_reached(self, roots: list[str]) -> list[str]:
        """A page is not a class of its own, but its items are."""
        seen: set[str] = set()
        while roots:
            name = roots.pop().removeprefix("Page_")
            if name not in seen:
                seen.add(name)
                roots.extend(references(self[name]))
        return sorted(filter(self.is_class, seen))

    def alternatives(self, schema: Json) -> list[Json]:
        """Flattens a schema into references to classes, and schemas of a single type."""
        if (name := name_of(schema)) and not self.is_class(name):
            return self.alternatives(self[name])
        if "oneOf" in schema:
            return [it for part in schema["oneOf"] for it in self.alternatives(part)]
        if isinstance(schema.get("type"), list):
            return [{**schema, "type": kind} for kind in schema["type"]]
        return [schema]

    def annotation(self, schema: Json, *, is_input: bool) -> str:
        parts = (self._single_annotation(it, is_input) for it in self.alternatives(schema))
        return " | ".join(dict.fromkeys(parts))

    def _single_annotation(self, schema: Json, is_input: bool) -> str:
        if name := name_of(schema):
            return name
        if schema["type"] == "array":
            item = self.annotation(schema["items"], is_input=is_input)
            return f"Sequence[{item}]" if is_input else f"list[{item}]"
        if schema["type"] == "object":
            values = schema.get("additionalProperties")
            value = self.annotation(values, is_input=is_input) if values else "Any"
            return f"Mapping[str, {value}]" if is_input else f"dict[str, {value}]"
        if schema["type"] == "string" and schema.get("format") == "date-time":
            return "datetime"
        if schema["type"] == "string" and "enum" in schema and is_input:
            return f"Literal{schema['enum']}"
        return SCALARS[schema["type"]]

    def decoder(self, schema: Json) -> str | None:
        """An expression for the function that decodes a value, or None if JSON is its type."""
        choices = [it for it in self.alternatives(schema) if it.get("type") != "null"]
        decoders = set(filter(None, map(self._single_decoder, choices)))
        if len(decoders) > 1:
            raise ValueError(f"cannot tell the alternatives of {schema} apart")
        return decoders.pop() if decoders else None

    def _single_decoder(self, schema: Json) -> str | None:
        if name := name_of(schema):
            return f"nested(lambda: {name})"
        if schema["type"] == "array" and (item := self.decoder(schema["items"])):
            return f"list_of({item})"
        if (values := schema.get("additionalProperties")) and self.decoder(values):
            raise ValueError(f"cannot decode the values of {schema}")
        return "timestamp" if schema.get("format") == "date-time" else None

    def description(self, schema: Json) -> str:
        """A field's own description, and that of its type if the type has no class to carry it."""
        parts = [schema, *schema.get("oneOf", [])]
        aliases = [it for it in map(name_of, parts) if it and not self.is_class(it)]
        parts += [self[it] for it in aliases if it != "Timestamp"]
        return " ".join(it["description"] for it in parts if "description" in it)


MODELS_HEADER = '''"""The records that the API returns."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from ._model import Model, field, list_of, nested, timestamp
'''

PARAMS_HEADER = '''"""The bodies of requests, which methods take as keyword arguments.

A field that is left out takes the server's default, and `None` is sent as `null`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from typing_extensions import Required, TypedDict
'''


def render_models(spec: Json) -> str:
    schemas = Schemas(spec)
    roots = [name for *_, it in operations(spec) for name in references(it["responses"])]
    names = schemas.classes_reached(roots + EVENT_DATA)
    names.remove("ErrorBody")
    # A class that extends another must follow it.
    names.sort(key=lambda name: "allOf" in schemas[name])
    return "\n".join([MODELS_HEADER, *(render_model(schemas, name) for name in names)])


def render_model(schemas: Schemas, name: str) -> str:
    parts = schemas[name].get("allOf", [schemas[name]])
    bases = ", ".join(filter(None, map(name_of, parts))) or "Model"
    text = f"class {name}({bases}):\n{docstring(schemas[name].get('description'), 4)}"
    for part in parts:
        for key, schema in part.get("properties", {}).items():
            annotation = schemas.annotation(schema, is_input=False)
            arguments = list(filter(None, [schemas.decoder(schema)]))
            if key not in part.get("required", []) and not annotation.endswith("None"):
                if default := omitted_value(schemas, schema):
                    arguments.append(f"default={default}")
                else:
                    annotation += " | None"
            if SENSITIVE & {key, f"{name}.{key}"}:
                arguments.append("sensitive=True")
            text += f"    {identifier(key)}: {annotation} = field({', '.join(arguments)})\n"
            text += docstring(schemas.description(schema), 4)
    return text


def omitted_value(schemas: Schemas, schema: Json) -> str | None:
    """The server leaves out some fields that are empty. Returns the type that makes that value."""
    first = schemas.alternatives(schema)[0]
    if name := name_of(first):
        return None if schemas[name].get("required") else "dict"
    return {"array": "list", "boolean": "bool", "object": "dict"}.get(first["type"])


def render_params(spec: Json) -> str:
    schemas = Schemas(spec)
    roots = [name for *_, it in operations(spec) for name in references(it.get("requestBody"))]
    whole: dict[str, tuple[str, set[str]]] = {
        name: (name, set()) for name in schemas.classes_reached(roots)
    }
    classes = [PARAMS_HEADER]
    for name, (source, omitted) in sorted((whole | PARTIAL_BODIES).items()):
        body = schemas[source]
        text = f"class {name}(TypedDict, total=False):\n{docstring(body.get('description'), 4)}"
        for key, schema in body["properties"].items():
            if key not in omitted:
                annotation = schemas.annotation(schema, is_input=True)
                if key in body.get("required", []):
                    annotation = f"Required[{annotation}]"
                text += f"    {identifier(key)}: {annotation}\n"
                text += docstring(schemas.description(schema), 4)
        classes.append(text)
    return "\n".join(classes)
