"""How the recorder and the tests both look at a release. It imports none of Baton, so that it serves any."""

import dataclasses
import json
import os
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from tests.compat.seeded import write_model

ADDRESS = "http://127.0.0.1:30000"
RECORDS = Path(__file__).with_name("releases")
PROBE = {"input_ids": [3, 1, 4, 1, 5], "sampling_params": {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}}


def furnish(folder):
    """The inputs that recorded commands name, from the folder in which they run."""
    write_model(folder / "model")
    write_model(folder / "updated", seed=1)
    (folder / "key.txt").write_text("a-key-that-is-long-enough-for-a-cluster\n")
    (folder / "template.jinja").write_text("{{ messages[0].content }}")
    (folder / "prompts.txt").write_text("".join(f"Count to {number}.\n" for number in range(80)))


def parsed(parse, arguments, **variables):
    """What a command's `parse` makes of these, as values that compare."""
    with patch.dict(os.environ, variables):
        return _plain(parse(arguments))


def _plain(value):
    if type(value).__name__ == "Given":  # it also says where each value came from
        return _plain(value.values)
    if dataclasses.is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if callable(value) else value


def as_arguments(line):
    """A line maps flags to their values, which are None for switches."""
    return [word for flag, value in line.items() for word in (flag, value) if word is not None]


def other_spellings(parse, line):
    """What `line` gives as variables, as the keys of --config's file, and as those of BATON_CONFIG's."""
    keys = {flag[2:].replace("-", "_"): value or "true" for flag, value in line.items()}
    Path("spelled.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items()))
    return [
        parsed(parse, [], **{f"BATON_{key.upper()}": value for key, value in keys.items()}),
        parsed(parse, ["--config", "spelled.yaml"]),
        parsed(parse, [], BATON_CONFIG="spelled.yaml"),
    ]


def fields_of(value, path=""):
    """The path of each key in some JSON, with the kind of its value unless that is null."""
    if isinstance(value, dict):
        return {found for key, each in value.items() for found in fields_of(each, f"{path}.{key}")} | {path}
    if isinstance(value, list):
        return {found for each in value for found in fields_of(each, f"{path}[]")} | {path}
    kind = {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(value))
    return {f"{path}:{kind}" if kind else path, path}


def leaves_of(value):
    """The fewest of `fields_of` that imply the rest."""
    fields = fields_of(value)
    return sorted(each for each in fields if each and not any(other.startswith(_below(each)) for other in fields))


def _below(path):
    return f"{path}.", f"{path}[", f"{path}:"


def answer_of(http, url, route, body):
    """The status, and the JSON of the reply or of its events."""
    method, path = route.split()
    response = http.request(method, url + path.replace("{name}", "model"), json=body)
    kind = response.headers["content-type"]
    if kind.startswith("text/event-stream"):
        return response.status_code, [json.loads(line[6:]) for line in response.iter_lines() if line[:7] == "data: {"]
    return response.status_code, response.json() if kind == "application/json" else None


def request_fields(description):
    """For each route in an OpenAPI description, the paths of the fields that its body may have."""
    schemas = description["components"]["schemas"]

    def walk(schema, path):
        if "$ref" in schema:
            yield from walk(schemas[schema["$ref"].rpartition("/")[2]], path)
        for each in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
            yield from walk(each, path)
        for name, each in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(each, f"{path}.{name}")

    def schema_of(operation):
        return operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})

    return {
        f"{method.upper()} {path}": sorted(set(walk(schema_of(operation), "")))
        for path, operations in description["paths"].items()
        for method, operation in operations.items()
    }


def metrics_of(page):
    """Each family's kind, and each series' name with each of its labels."""
    found = set()
    for family in text_string_to_metric_families(page):
        found.add(f"{family.name} is a {family.type}")
        found.update(f"{each.name}{{{label}}}" for each in family.samples for label in each.labels or [""])
    return found
