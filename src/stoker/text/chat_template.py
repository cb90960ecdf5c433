"""Finding a model's chat template and rendering a conversation with it."""

import os.path
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2 import nodes

from stoker.core.errors import RequestError, StokerError, first_line
from stoker.core.files import read_text
from stoker.core.request import ChatPrompt
from stoker.text import history
from stoker.text.calls.formats import GEMMA4, GRANITE3, HARMONY, detect_dialect
from stoker.text.messages import Message, normalize_messages
from stoker.text.sandbox import compile_template, render_template, template_environment

_STANDARD_ROLES = {"system", "user", "assistant", "tool"}
_MAX_CUSTOM_ROLES = 64  # each costs a search through the prompt
# Shows where the final message ends. The space reveals whether the template trims messages.
_END_MARK = "STOKER_END_OF_FINAL_MESSAGE "


class _Template:
    def __init__(self, source: str) -> None:
        environment = template_environment()
        try:
            tree = environment.parse(source)
            self._compiled = compile_template(environment, source)
        except jinja2.TemplateSyntaxError as error:
            raise StokerError(
                f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):  # the latter is Python's, about Jinja's output
            raise StokerError("the chat template nests too deeply") from None
        self.reads_parts = any(_loops_over_content(tree))
        self.literals = {c.value for c in tree.find_all(nodes.Const) if isinstance(c.value, str)}
        self._calls = detect_dialect([source]).calls
        self._reads_calls = "tool_calls" in source
        self._is_gemma3 = "<start_of_turn>" in source
        self._knows_tools = self._calls is not None or "arguments" in source

    def render(self, variables: dict[str, Any]) -> str:
        """If the messages are refused, they get a second try in a plainer form."""
        if self._calls is HARMONY:
            variables = history.fit_harmony(variables)
        messages = variables["messages"]
        if self._is_gemma3:
            messages = history.with_system_text(messages)
        if self._calls is GRANITE3 and not self._reads_calls:
            messages = history.with_granite_calls(messages)
        if self._calls is GEMMA4 and self._ends_turn_after_results:
            messages = history.with_text_before_calls(messages)
        try:
            return render_template(self._compiled, variables | {"messages": messages})
        except jinja2.TemplateError:
            plainer = history.with_one_system(messages)
            if not self._knows_tools:
                plainer = history.without_tool_turns(plainer)
            if plainer == messages:
                raise
        return render_template(self._compiled, variables | {"messages": plainer})

    @cached_property
    def _ends_turn_after_results(self) -> bool:
        """Gemma 4's puts a calling message's text last, and leaves the model no open turn."""
        call = {"id": "1", "function": {"name": "f", "arguments": {}}}
        messages = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "PREAMBLE", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
        ]
        try:
            text = render_template(self._compiled, {"messages": messages})
        except Exception:  # it may need more than this to go on
            return False
        return "PREAMBLE" in text.partition("RESULT")[2]


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` are by name; "default" is used, or "tool_use" when there are tools."""
        self.sources = {name: sources[name] for name in ("default", "tool_use") if name in sources}
        self._templates = {name: _Template(source) for name, source in self.sources.items()}
        self._special_tokens = special_tokens

    @classmethod
    def load(
        cls,
        folder: Path,
        tokenizer_config: Mapping[str, Any],
        special_tokens: Mapping[str, str],
        override: str | None = None,
    ) -> Self:
        """`override` is a file's path, or the template itself."""
        if override is None:
            return cls(_checkpoint_sources(folder, tokenizer_config), special_tokens)
        # os.path, because Path's methods raise on text too long to be a file name.
        is_inline = ("{{" in override or "{%" in override) and not os.path.exists(override)  # noqa: PTH110
        source = override if is_inline else read_text(Path(os.path.expanduser(override)))  # noqa: PTH111
        if "{{" not in source and "{%" not in source:
            raise StokerError(f"{override} is not a chat template: it has no Jinja in it")
        return cls({"default": source}, special_tokens)

    def render(self, chat: ChatPrompt) -> str:
        template = self._templates.get("tool_use") if chat.tools is not None else None
        template = template or self._templates.get("default")
        if template is None:
            raise RequestError(
                "this model has no chat template; give one with --chat-template, "
                "or use plain completions",
                "messages",
            )
        messages = normalize_messages(
            chat.messages,
            keep_parts=template.reads_parts,
            has_developer_role="developer" in template.literals,
        )
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise RequestError(
                    "continue_final_message needs add_generation_prompt to be false",
                    "continue_final_message",
                )
            _mark_end(messages[-1])
        variables = {
            **self._special_tokens,
            **chat.template_kwargs,
            "messages": messages,
            "tools": chat.tools,
            "documents": chat.documents,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        try:
            text = template.render(variables)
        except RequestError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(
                f"the chat template rejected the messages: {first_line(error)}", "messages"
            ) from None
        _check_roles(messages, template, text)
        return _cut_at_mark(text) if chat.continue_final_message else text


def _checkpoint_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    configured = tokenizer_config.get("chat_template") or []
    if isinstance(configured, str):
        return {"default": configured}
    try:
        return {entry["name"]: str(entry["template"]) for entry in configured}
    except (KeyError, TypeError):
        raise StokerError("tokenizer_config.json: chat_template is malformed") from None


def _loops_over_content(tree: nodes.Template) -> Iterator[bool]:
    """For each loop, whether it runs over something called "content"."""
    for loop in tree.find_all(nodes.For):
        source: nodes.Node | None = loop.iter
        while isinstance(source, nodes.Filter):
            source = source.node
        match source:
            case nodes.Getattr(attr="content") | nodes.Name(name="content"):
                yield True
            case nodes.Getitem(arg=nodes.Const(value="content")):
                yield True


def _check_roles(messages: list[Message], template: _Template, text: str) -> None:
    """Many templates skip, without a word, a message whose role they do not know."""
    known = _STANDARD_ROLES | template.literals
    unknown = {message["role"] for message in messages} - known
    if len(unknown) > _MAX_CUSTOM_ROLES:
        raise RequestError(
            f"the messages have {len(unknown)} roles of their own; "
            f"the limit is {_MAX_CUSTOM_ROLES}",
            "messages",
        )
    for index, message in enumerate(messages):
        role = message["role"]
        if role in unknown and not _is_shown(message, text):
            raise RequestError(
                f"the chat template leaves out messages[{index}], whose role is {role!r}; "
                "use system, user, assistant or tool",
                f"messages[{index}].role",
            )
        unknown.discard(role)


def _is_shown(message: Message, text: str) -> bool:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content[:1]]
    return all(piece.strip() in text for piece in texts)


def _mark_end(message: Message) -> None:
    content = message["content"]
    if isinstance(content, list) and content:
        content[-1]["text"] += _END_MARK
    else:
        message["content"] = (content or "") + _END_MARK


def _cut_at_mark(text: str) -> str:
    head, mark, tail = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise RequestError(
            "the chat template leaves out the final message, so it cannot be continued",
            "continue_final_message",
        )
    return head if tail.startswith(" ") else head.rstrip()
