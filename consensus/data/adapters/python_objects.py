"""Convert pydantic objects, such as LangChain's messages and documents, and their printed forms to JSON values."""

import ast
import re
import warnings
from typing import Any

from consensus.core.errors import RowError, truncate_text
from consensus.data.cells import STRING_LITERAL_PATTERN, parse_structure

_MESSAGE_STR_PATTERN = re.compile(r"content=['\"\[].* (?:additional_kwargs|response_metadata|tool_call_id)=", re.DOTALL)
_DOCUMENT_PREFIX = "page_content='"
_REPR_PATTERN = re.compile(r"\[?(?:Document|(?:AI|Human|System|Tool|Chat)Message(?:Chunk)?)\(\w+=")
_NESTED_REPR_PATTERN = re.compile(r"\{'.*\b(?:Document|(?:AI|Human)Message)\(\w+=", re.DOTALL)
_FIELD_SEPARATOR_PATTERN = re.compile(rf"({STRING_LITERAL_PATTERN})|(?<!,) (?=\w+=)")
_OPAQUE_OBJECT_PATTERN = re.compile(rf"({STRING_LITERAL_PATTERN})|<[^<>]*>")
PRINTED_PREFIXES = ("content=", "page_content=", "AIMessage", "[AIMessage", "Document(", "[Document(")
"""A reply or a context that starts with none of these is not a printed object."""


def load_value(value: Any) -> Any:
    """Return `value` as a JSON value if it is a pydantic object, its `str` or `repr`, or serialized. Else `value`."""
    if type(value) in (dict, list):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if not isinstance(value := parse_structure(value), str):
        return value
    if value.startswith(_DOCUMENT_PREFIX):  # `Document.__str__` does not escape its text.
        text, has_metadata, _ = value.removeprefix(_DOCUMENT_PREFIX).partition("' metadata={")
        return {"page_content": text if has_metadata else text.removesuffix("'")}
    if _MESSAGE_STR_PATTERN.match(value):
        fields = _parse_repr(f"Message({_FIELD_SEPARATOR_PATTERN.sub(lambda match: match[1] or ', ', value)})")
        is_reply = "tool_calls" in fields or fields.get("response_metadata")
        return fields | {"type": "tool" if "tool_call_id" in fields else "ai" if is_reply else "human"}
    text = value.lstrip()
    return _parse_repr(text) if _REPR_PATTERN.match(text) or _NESTED_REPR_PATTERN.match(text) else value


def _parse_repr(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(_OPAQUE_OBJECT_PATTERN.sub(lambda match: match[1] or "None", text), mode="eval")
        return _evaluate_node(tree.body)
    except ValueError, SyntaxError, RecursionError, MemoryError:
        raise RowError(f"expected a complete printed LangChain object, got {truncate_text(text)!r}") from None


def _evaluate_node(node: ast.expr) -> Any:
    """Evaluate literals only. A constructor call becomes its keyword arguments, with the class name as `type`."""
    match node:
        case ast.Call(func=ast.Name(id=class_name), keywords=keywords):
            return {"type": class_name} | {str(keyword.arg): _evaluate_node(keyword.value) for keyword in keywords}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_evaluate_node, items))
        case ast.Dict(keys=keys, values=values):
            return {
                str(_evaluate_node(key)): _evaluate_node(item) for key, item in zip(keys, values, strict=True) if key
            }
        case ast.Constant(value=str(text)):
            text.encode()  # An unpaired surrogate raises a `ValueError`.
            return text
        case ast.Constant(value=int() | float()) | ast.UnaryOp():
            return ast.literal_eval(node)
    return None
