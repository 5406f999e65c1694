"""Describes what JSON schemas accept: the HTTP requests, and the Helm chart's values."""

import json

import yaml

from tests.release.surface.compare import LOWER_BOUNDS, UPPER_BOUNDS


def describe_requests(http):
    """Describe each route in a gateway's OpenAPI document, with the fields of its body."""
    document = http.get("/openapi.json").json()
    described = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            fields = {}
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                fields = _describe_fields([schema], document, "body")
            # A client never sends the name of a path parameter.
            route = path.partition("{")[0] + ("*" if "{" in path else "")
            described[f"{method.upper()} {route}"] = fields
    return described


def describe_chart(root):
    """Describe the values files and the schema of the chart in the project at `root`."""
    chart = root / "helm"
    described = {}
    for file in sorted(chart.glob("values*.yaml")):
        described[file.name] = dict(_leaves(yaml.safe_load(file.read_text()), ""))
    schema = json.loads((chart / "values.schema.json").read_text())
    described["values.schema.json"] = _describe_fields([schema], schema, "values")
    return described


def _leaves(values, prefix):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, {"default": value}


def _describe_fields(schemas, document, path):
    """Map `path`, and each path below it, to what any of `schemas` accepts there.

    References are followed, so the names of the models do not matter.
    """
    variants = [variant for schema in schemas for variant in _variants(schema, document)]
    children = {}
    for variant in variants:
        for name, schema in variant.get("properties", {}).items():
            children.setdefault(f"{path}.{name}", []).append(schema)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(variant.get(keyword), dict):
                children.setdefault(path + suffix, []).append(variant[keyword])

    described = {path: _describe_field(variants)}
    for schema in schemas:
        if "default" in schema:
            described[path]["default"] = schema["default"]
    for child_path, child_schemas in children.items():
        described |= _describe_fields(child_schemas, document, child_path)
    return described


def _variants(schema, document):
    """Return the plain schemas that a reference or a union stands for."""
    if reference := schema.get("$ref"):
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        return _variants(target, document)
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [variant for member in members for variant in _variants(member, document)]
    return [schema]


def _describe_field(variants):
    types = set()
    choices = []
    for variant in variants:
        named = variant.get("type", [])
        types.update([named] if isinstance(named, str) else named)
        listed = [variant["const"]] if "const" in variant else variant.get("enum", [])
        choices += [choice for choice in listed if choice not in choices]

    objects = [variant for variant in variants if variant.get("type") == "object"]
    required = [set(variant.get("required", ())) for variant in objects]
    always_required = sorted(set.intersection(*required)) if required else []
    facts = {"types": sorted(types), "choices": choices, "required": always_required}
    described = {name: values for name, values in facts.items() if values}
    for keywords, loosest in ((LOWER_BOUNDS, min), (UPPER_BOUNDS, max)):
        for keyword in keywords:
            if bounds := [variant[keyword] for variant in variants if keyword in variant]:
                described[keyword] = loosest(bounds)
    return described
