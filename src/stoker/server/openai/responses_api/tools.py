"""The Responses API's kinds of tool, each as a plain function, which is all that a model knows."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import MAX_TOOLS, ToolUse
from stoker.server.conversations import function_tool, objects, string, tool_use

# Tools that OpenAI's own servers run.
HOSTED_TOOLS = {
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",  # unless the client runs it
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
}
SEARCH_NAME = "tool_search"  # of the function that stands for the client's search for tools

_MAX_NAMESPACE_LENGTH = 125  # a function's whole name may have 128 characters


class ClientTool(NamedTuple):
    """The client's tool behind a function that the model is shown."""

    type: str  # function, custom or tool_search
    name: str
    namespace: str | None = None


class ToolSet:
    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}  # as templates take them, by the model's name for each
        self.notices: set[str] = set()  # for the log; none quotes the client
        self._tools: dict[str, ClientTool] = {}

    def add(self, tools: object, where: str, may_replace: bool = False) -> list[str]:
        """Adds tools and returns their functions' names. With `may_replace`, a name may recur."""
        names = []
        for tool, place in objects(tools, where):
            kind = str(tool.get("type"))
            if kind == "namespace":
                names += [self._add(*member, may_replace) for member in _members(tool, place)]
            elif kind == "tool_search" and tool.get("execution") == "client":
                names.append(self._add(tool | {"name": SEARCH_NAME}, place, may_replace))
            elif kind in HOSTED_TOOLS:
                self.notices.add(f"Skipped the hosted tool {kind}, which Stoker cannot run")
            else:
                names.append(self._add(tool, place, may_replace))
        return names

    def client_tool(self, function_name: str) -> ClientTool:
        return self._tools.get(function_name) or ClientTool("function", function_name)

    def choose(self, choice: str | Json, is_parallel: bool) -> ToolUse | None:
        """Applies `tool_choice`. With `allowed_tools`, only those functions remain."""
        match choice:
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": listed}:
                self._keep_only(objects(listed, "tool_choice.tools"))
                choice = mode
            case {"type": "function" | "custom", "name": str()} if isinstance(choice, dict):
                choice = {"type": "function", "name": self._find(choice, "tool_choice")}
        return tool_use(choice, bool(self.functions), is_parallel)

    def _find(self, given: Json, where: str) -> str:
        """The function that a tool choice names. A bare name may be inside one namespace."""
        if (name := function_name(given, where)) in self._tools:
            return name
        found = [own for own, tool in self._tools.items() if tool.name == name]
        if len(found) != 1:
            problem = "is in several namespaces" if found else "is not in tools"
            raise RequestError(f"{where} names {name!r}, which {problem}", "tool_choice")
        return found[0]

    def _keep_only(self, allowed: list[tuple[Json, str]]) -> None:
        if len(allowed) > MAX_TOOLS:
            raise RequestError(f"tool_choice may allow up to {MAX_TOOLS} tools", "tool_choice")
        names = set()
        for tool, place in allowed:
            if (kind := str(tool.get("type"))) == "namespace":
                namespace = string(tool, "name", place)
                names |= {own for own, to in self._tools.items() if to.namespace == namespace}
            elif kind == "tool_search":
                names.add(SEARCH_NAME)
            elif kind not in HOSTED_TOOLS:
                names.add(self._find(tool, place))
        self.functions = {name: each for name, each in self.functions.items() if name in names}

    def _add(self, tool: Json, where: str, may_replace: bool) -> str:
        if (kind := tool.get("type")) not in ("function", "custom", "tool_search"):
            raise RequestError(
                f"{where} has type {kind!r}, which is not supported; describe it as a function",
                where,
            )
        name = function_name(tool, where)
        if name in self.functions and not may_replace:
            raise RequestError(f"{where} needs a name of its own: {name!r} is taken", where)
        if kind == "custom":
            tool = self._custom_as_function(tool, where)
        elif schema := tool.get("output_schema"):
            returns = f"It returns JSON of this schema: {json.dumps(schema, ensure_ascii=False)}"
            tool = tool | {"description": _joined(tool.get("description"), returns)}
        self.functions[name] = function_tool(tool | {"name": name}, tool.get("parameters"))
        self._tools[name] = ClientTool(kind, tool["name"], tool.get("namespace"))
        if len(self.functions) > MAX_TOOLS:
            raise RequestError(f"a request may have 1 to {MAX_TOOLS} tools", "tools")
        return name

    def _custom_as_function(self, tool: Json, where: str) -> Json:
        """A custom tool as a function whose one argument, `input`, is the tool's free text."""
        text: Json = {"type": "string"}
        rule = ""
        match tool.get("format"):
            case None | {"type": "text"}:
                pass
            case {"type": "grammar", "syntax": "regex", "definition": str(regex)}:
                text["pattern"] = f"^(?:{regex})$"
                rule = f"The input must match this regular expression:\n{regex}"
            case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
                rule = f"The input must follow this Lark grammar:\n{grammar}"
                self.notices.add("A custom tool's Lark grammar is shown to the model, not enforced")
            case _:
                raise RequestError(
                    f"{where}.format must be text, or a grammar with a definition in lark or regex",
                    f"{where}.format",
                )
        parameters = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        description = _joined(tool.get("description"), rule) or None
        return tool | {"description": description, "parameters": parameters, "strict": True}


def function_name(given: Json, where: str) -> str:
    """The model's name for a tool or a call: `namespace__name` in a namespace, as in vLLM."""
    name = string(given, "name", where)
    return f"{string(given, 'namespace', where)}__{name}" if given.get("namespace") else name


def _members(given: Json, where: str) -> Iterator[tuple[Json, str]]:
    """A namespace's tools. Templates have no place for its description, so the first carries it."""
    if not 0 < len(namespace := string(given, "name", where)) <= _MAX_NAMESPACE_LENGTH:
        raise RequestError(
            f"{where}.name must have 1 to {_MAX_NAMESPACE_LENGTH} characters", f"{where}.name"
        )
    for index, (tool, place) in enumerate(objects(given.get("tools"), f"{where}.tools")):
        if index == 0 and given.get("description"):
            preface = f"{namespace}: {string(given, 'description', where)}"
            tool = tool | {"description": _joined(preface, tool.get("description"))}
        yield tool | {"namespace": namespace}, place


def _joined(*paragraphs: object) -> str:
    return "\n\n".join(str(each) for each in paragraphs if each)
