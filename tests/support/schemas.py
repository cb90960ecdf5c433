"""Varied JSON schemas, most of which allow only short answers."""

import random

_LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "maximum": 1500},
    {"type": "integer", "multipleOf": 3, "exclusiveMinimum": 0, "maximum": 99},
    {"type": "number", "minimum": 0.5, "exclusiveMaximum": 7},
    {"type": "string", "minLength": 2, "maxLength": 9},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": ["string", "null"], "maxLength": 4},
    {"enum": ["red", "grün", "青", 3, None]},
    {"const": {"a": [1, 'q"\n']}},
    {"$ref": "#/$defs/point"},
]
_POINT = {"type": "array", "prefixItems": [{"enum": [0, 1]}] * 2, "items": False, "minItems": 2}
_KEYS = ["id", "name", "größe", "a b", "tags", 'q"', "items"]


def random_schema(seed):
    rng = random.Random(seed)
    return {**_node(rng, 3, rng.choice(["object", "object", None])), "$defs": {"point": _POINT}}


def _node(rng, depth, kind=None):
    kind = kind or rng.choice(["leaf"] * 3 + ["object", "array", "anyOf"] * bool(depth))
    if kind == "object":
        keys = rng.sample(_KEYS, rng.randint(1, 4))
        return {
            "type": "object",
            "properties": {key: _node(rng, depth - 1) for key in keys},
            "required": rng.sample(keys, rng.randint(0, len(keys))),
            "additionalProperties": False,
        }
    if kind == "array":
        bounds = {"minItems": rng.randint(0, 2), "maxItems": 3}
        return {"type": "array", "items": _node(rng, depth - 1), **bounds}
    if kind == "anyOf":
        return {"anyOf": [_node(rng, depth - 1) for _ in range(2)]}
    return rng.choice(_LEAVES)
