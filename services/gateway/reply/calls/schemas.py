"""What a tool's JSON schema says about how an argument is written. No schema makes it raise."""

from typing import Any

from baton.services.gateway.request import Json

ALL_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_MAX_BRANCHES = 64

_COMBINING = {"$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if"}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_CONSTRAINTS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
        *("minItems", "maxItems", "uniqueItems", "contains"),
    },
    "object": {
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
    },
}
_KEYWORDS = {"type", "enum", "const"}.union(_COMBINING, *_CONSTRAINTS.values())
_TYPE_OF = dict(zip((str, float, int, bool, type(None), list, dict), ALL_TYPES, strict=True))


def has_type(value: Any, types: set[str]) -> bool:
    name = _type_of(value)
    if name == "number" and value.is_integer():
        name = "integer"
    return name in types or (name == "integer" and "number" in types)


def resolve(reference: Any, root: Json) -> Any:
    """The part of `root` that a `$ref` names, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = dict(zip(map(str, range(_MAX_BRANCHES)), node, strict=False))
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


def branches(schema: Any, root: Json) -> list[Json]:
    """`schema` and the schemas that it refers to or combines."""
    found = [schema] if isinstance(schema, dict) else [{}]
    for each in found:
        inner = [resolve(each.get("$ref"), root)]
        for items in map(each.get, ("anyOf", "oneOf", "allOf")):
            inner += items[:_MAX_BRANCHES] if isinstance(items, list) else ()
        for other in inner:
            is_new = isinstance(other, dict) and not any(other is known for known in found)
            if is_new and len(found) < _MAX_BRANCHES:
                found.append(other)
    return found


def properties_of(root: Json) -> Json:
    """The schema of each argument that a tool declares."""
    declared = (each.get("properties") for each in reversed(branches(root, root)))
    return {key: x for each in declared if isinstance(each, dict) for key, x in each.items()}


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a value of `schema` may have: all of them, if it names none."""
    types = set()
    for each in branches(schema, root):
        types |= set(_named_types(each)) | ({"null"} if each.get("nullable") is True else set())
        types |= set(map(_type_of, (_constants(each) or [])[:_MAX_BRANCHES]))
    return types or set(ALL_TYPES)


def alternatives(schema: Any, root: Json) -> list[Json] | None:
    """`schema` as a union, or None if it is more than that.

    Each member is `{"const": value}`, or has one `type` and only the keywords that constrain it.
    """
    found: list[Json] = []
    pending = [schema]
    for count, each in enumerate(pending):
        each = {} if each is True else each
        if not isinstance(each, dict) or count > _MAX_BRANCHES:
            return None
        if any(each is earlier for earlier in pending[:count]):
            continue
        used, types = each.keys() & _KEYWORDS, _named_types(each) or ALL_TYPES
        if used == {"$ref"}:
            pending.append(resolve(each["$ref"], root))
        elif used == {"anyOf"} and isinstance(each["anyOf"], list):
            pending += each["anyOf"][: _MAX_BRANCHES + 1]
        elif used & _COMBINING or ("type" in used and not _named_types(each)):
            return None
        elif used & {"enum", "const"}:
            if len(used - {"type"}) > 1 or (values := _constants(each)) is None:
                return None
            found += [{"const": value} for value in values if has_type(value, set(types))]
        else:
            for name in types:
                own = used & _CONSTRAINTS.get(name, set())
                found.append({"type": name} | {key: each[key] for key in sorted(own)})
    return found or None


def is_plain_string(member: Json) -> bool:
    """True for a member of a union that a grammar can hold to its schema as unquoted text."""
    if "const" in member:
        return isinstance(member["const"], str)
    limits = [value for key, value in member.items() if key != "type"]
    is_only_limited = member.keys() <= {"type", "minLength", "maxLength"}
    return (
        member["type"] == "string"
        and is_only_limited
        and all(type(limit) is int and limit >= 0 for limit in limits)
    )


def needs_quotes(schema: Any, root: Json) -> bool:
    """True if a grammar makes the model write this argument as JSON, even between tags."""
    members = alternatives(schema, root)
    if members is None:
        return True
    if {"type": "string"} in members or "string" not in types_of(schema, root):
        return False
    return not all(
        is_plain_string(each) or each in ({"type": "null"}, {"const": None}) for each in members
    )


def _type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "object")


def _named_types(schema: Json) -> list[str]:
    named = schema.get("type")
    return [name for name in ALL_TYPES if name in (named if isinstance(named, list) else [named])]


def _constants(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None
