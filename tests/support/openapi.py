"""Checks a reply against the server's own OpenAPI document."""

import jsonschema


def check_reply(document, reply):
    """Assert that an httpx response has its route's schema, and no field that it leaves out."""
    responses = document["paths"][reply.url.path][reply.request.method.lower()]["responses"]
    content = responses["200" if reply.is_success else "default"]["content"]
    schemas = {
        name: {"additionalProperties": False} | schema
        for name, schema in document["components"]["schemas"].items()
    }
    schema = content["application/json"]["schema"]
    assert schema
    jsonschema.validate(reply.json(), schema | {"components": {"schemas": schemas}})
