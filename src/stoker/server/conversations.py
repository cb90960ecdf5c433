"""What Chat Completions, Responses and Messages share in translating a request.

`where` is a value's path in the body, such as `messages[0].content`, which errors name.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import Field

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.image_parts import image_part
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.sampling_params import SamplingParams
from stoker.protocol.structured_outputs import ToolUse
from stoker.server.validation import Body


class ConversationBody(Body):
    """The fields that the Responses and Messages APIs share, with Stoker's additions to both."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def _conversation(
        self, prompt: ChatPrompt, use: ToolUse | None, **params: Any
    ) -> GenerationRequest:
        params |= {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        sampling = SamplingParams(**params)
        return GenerationRequest(
            [prompt],
            sampling,
            self.model,
            self.cache_salt,
            stream=self.stream,
            tool_use=use,
            priority=self.priority,
        )


def string(holder: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise RequestError(f"{where}.{key} must be a string", f"{where}.{key}")
    return value


def objects(given: object, where: str) -> list[tuple[Json, str]]:
    """The objects of a list, each with its path in the body."""
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise RequestError(f"{where} must be a string or a list of objects", where)
    return [(each, f"{where}[{index}]") for index, each in enumerate(given)]


def unsupported_part(part: Json, where: str) -> RequestError:
    return RequestError(
        f"{where} has type {part.get('type')!r}, which is not supported there", where
    )


def text_content(content: object, where: str, text_keys: Mapping[str, str]) -> str:
    """A string, or its parts joined. `text_keys` says where each type of part has its text."""
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, place, text_keys) for part, place in objects(content, where))


def mixed_content(
    content: object,
    where: str,
    text_keys: Mapping[str, str],
    image_url: Callable[[Json, str], str | None],
) -> str | list[Json]:
    """As `text_content`, but with images. `image_url` is None for a part that is no image."""
    if isinstance(content, str):
        return content
    pieces: list[str | Json] = []
    for part, place in objects(content, where):
        if (url := image_url(part, place)) is not None:
            pieces.append(image_part(url))
        else:
            pieces.append(_part_text(part, place, text_keys))
    return joined_content(pieces)


def joined_content(pieces: Sequence[str | Json]) -> str | list[Json]:
    """Texts that are neighbours become one. It is a list of parts only if there are others."""
    if all(isinstance(piece, str) for piece in pieces):
        return "\n".join(map(str, pieces))
    parts: list[Any] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        parts += [{"type": "text", "text": "\n".join(map(str, alike))}] if is_text else alike
    return parts


def _part_text(part: Json, where: str, text_keys: Mapping[str, str]) -> str:
    if (key := text_keys.get(str(part.get("type")))) is None:
        raise unsupported_part(part, where)
    return string(part, key, where)


def function_tool(given: Json, parameters: object) -> Json:
    """A tool in Chat Completions' form and key order, which is what chat templates expect."""
    function = {key: given.get(key) for key in ("name", "description")}
    function |= {"parameters": parameters, "strict": given.get("strict") or None}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def function_call(call_id: str, name: str, arguments: object) -> Json:
    """A tool call in Chat Completions' form, where the arguments are JSON text."""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_use(choice: object, has_tools: bool, is_parallel: bool) -> ToolUse | None:
    """Reads OpenAI's `tool_choice`, whose name may stand beside the type or under `function`."""
    match choice:
        case "none":
            return None
        case "auto":
            return ToolUse(is_parallel=is_parallel) if has_tools else None
        case "required":
            return ToolUse(is_required=True, is_parallel=is_parallel)
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            return ToolUse(is_required=True, name=name)
    raise RequestError("tool_choice must be none, auto, required or a function", "tool_choice")


def structured_outputs(given: Json | None, param: str) -> Json | None:
    """Reads OpenAI's `response_format`, whose schema may be under `json_schema` or not."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"schema": dict(one), "json_schema": {"schema": dict(other)}} if one != other:
            raise RequestError(f"{param} has two schemas; give only one", param)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return {"json": schema}
        case {"type": "json_object", "json_schema": {"schema": schema}} | {
            "type": "json_object",
            "schema": schema,
        } if schema:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
    raise RequestError(f"{param} must be text, json_object, or json_schema with a schema", param)


def effort_kwargs(effort: object) -> Json:
    """A reasoning effort as chat template arguments, since the template turns thinking on."""
    if effort is None:
        return {}
    if not isinstance(effort, str):
        raise RequestError("the reasoning effort must be a string", "reasoning")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
