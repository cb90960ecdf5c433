"""Which of a request's tools the model is shown."""

import json
import logging
from functools import cache

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.server.conversations import function_tool, objects, string

logger = logging.getLogger(__name__)

# Tools that Anthropic's own servers run, by the start of their type. Most go on with a date.
_HOSTED_TOOLS = (
    "advisor",
    "code_execution",
    "mcp_toolset",
    "tool_search_tool",
    "web_fetch",
    "web_search",
)
# What a conversation that began on those servers holds, and only they can read.
HOSTED_BLOCKS = {
    "advisor_tool_result",
    "bash_code_execution_tool_result",
    "code_execution_tool_result",
    "mcp_tool_result",
    "mcp_tool_use",
    "redacted_thinking",
    "server_tool_use",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "web_fetch_tool_result",
    "web_search_tool_result",
}


@cache  # agents send the same with every request
def log_skipped(what: str) -> None:
    """`what` must not quote the client."""
    logger.warning("Skipped %s, which is for Anthropic's servers", what)


class DeferredToolSet:
    """A tool with `defer_loading` is hidden until the conversation refers to it."""

    def __init__(self, tools: object) -> None:
        self._functions: dict[str, Json] = {}  # as templates take them, by name
        self._hidden: set[str] = set()
        hosted: set[str] = set()
        for tool, where in objects(tools, "tools"):
            if kinds := set(filter(str(tool.get("type")).startswith, _HOSTED_TOOLS)):
                hosted |= kinds
                continue
            function = _function(tool, where)
            if (name := tool["name"]) in self._functions:
                raise RequestError(f"{where} needs a name of its own: {name!r} is taken", where)
            self._functions[name] = function
            if tool.get("defer_loading"):
                self._hidden.add(name)
        # Claude Code searches with such a request, and would take what the model made up as found.
        if hosted == {"web_search"} and not self._functions:
            raise RequestError("the only tool is web_search, which Stoker cannot run", "tools")
        for kind in sorted(hosted):
            log_skipped(f"the hosted tool {kind}")
        # Stoker runs no search, so what the model could not otherwise find is shown from the start.
        if "tool_search_tool" in hosted or len(self._hidden) == len(self._functions):
            self._hidden.clear()
        self._removed: set[str] = set()

    def load(self, name: str) -> None:
        self._hidden.discard(name)

    def change(self, block: Json, where: str) -> None:
        """Applies a `tool_addition` or a `tool_removal`."""
        match block["type"], block.get("tool"):
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                self._removed.add(name)
                return
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                pass
            case "tool_addition", {"type": "tool_definition", "definition": dict(tool)}:
                function = _function(tool, f"{where}.tool.definition")
                self._functions[name := tool["name"]] = function
            case _:
                raise RequestError(f"{where}.tool must name or define a custom tool", where)
        self._removed.discard(name)
        self.load(name)

    def shown(self) -> list[Json]:
        left_out = self._hidden | self._removed
        return [function for name, function in self._functions.items() if name not in left_out]


def _function(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(
            f"{where} has type {tool['type']!r}; only custom tools are supported", where
        )
    string(tool, "name", where)
    if examples := tool.get("input_examples"):
        listed = f"Examples of input: {json.dumps(examples, ensure_ascii=False)}"
        tool = tool | {"description": f"{tool.get('description') or ''}\n\n{listed}".lstrip()}
    return function_tool(tool, tool.get("input_schema"))
