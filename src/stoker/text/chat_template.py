"""Choosing a model's chat template and rendering a conversation with it."""

import os.path
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import nodes

from stoker.protocol.errors import RequestError, StokerError, first_line
from stoker.protocol.request import SYSTEM_ROLES, ChatPrompt
from stoker.text.adaptation.capabilities import Capabilities
from stoker.text.adaptation.probes import probe_capabilities, probe_image_roles
from stoker.text.adaptation.reasoning_effort import Efforts
from stoker.text.adaptation.rewrite import Conversation, rewrite
from stoker.text.control_tokens import unescape
from stoker.text.image_marks import as_image_parts, replace_marks, restore_marks
from stoker.text.messages import Message, normalize_messages, text_of
from stoker.text.sandbox import (
    MAX_RENDER_SECONDS,
    compile_template,
    parse_template,
    render_template,
)
from stoker.text.template_files import checkpoint_sources
from stoker.text.tool_parsers.dialect import detect_dialect
from stoker.text.tool_parsers.formats import CallFormat
from stoker.utils.files import read_text

_STANDARD_ROLES = {"system", "developer", "user", "assistant", "tool"}
_MAX_CUSTOM_ROLES = 64  # each costs a search through the prompt
# Shows where the final message ends. The space reveals whether the template trims messages.
_END_MARK = "STOKER_END_OF_FINAL_MESSAGE "
_WORD, _DESCRIPTION_START = re.compile("[A-Za-z]+"), 200  # characters
_GREETING = [{"role": "user", "content": "Hi"}]


class _Template:
    """One compiled Jinja template, and what probing has found that it can show."""

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        tool_format: CallFormat | None,
        image_placeholder: str,
    ) -> None:
        tree, self._compiled = parse_template(source), compile_template(source)
        self.literals = {c.value for c in tree.find_all(nodes.Const) if isinstance(c.value, str)}
        self._reads_parts = any(_loops_over_content(tree))
        # SmolLM3's first templates know tools only by another name.
        names = {name.name for name in tree.find_all(nodes.Name)}
        self._reads_xml_tools = "xml_tools" in names and "tools" not in names
        self._tool_format = tool_format
        self._image_placeholder = image_placeholder
        self._special_tokens = special_tokens
        self._probing_seconds = 0.0  # of CPU time; all probes together get that of one render

    @cached_property
    def capabilities(self) -> Capabilities:
        can = probe_capabilities(self._try, self._tool_format)
        # Many templates print any role's name, though their models have never seen this one.
        return replace(can, developer=can.developer and "developer" in self.literals)

    @cached_property
    def efforts(self) -> Efforts:
        greeting = rewrite(Conversation(_GREETING), self.capabilities, self._tool_format)
        return Efforts.probe(lambda variables: self._try(greeting, variables), self.literals)

    @cached_property
    def image_roles(self) -> frozenset[str]:
        if not (placeholder := self._image_placeholder):
            return frozenset()
        return probe_image_roles(self._try, self.capabilities, self._tool_format, placeholder)

    def render(self, conversation: Conversation, variables: Mapping[str, Any], adapts: bool) -> str:
        """Tries ever plainer rewrites. If the template rejects all, its first error is reported."""
        refusal = None
        for form, given in self._forms(conversation, variables, adapts):
            try:
                text = self._render_with_images(form, given)
                if not adapts or not self._leaves_out_tools(form, given, text):
                    return text
            except RequestError:  # past the sandbox's limit of time or length
                raise
            except Exception as error:  # a template can fail in any way that Python can
                refusal = refusal or error
        assert refusal is not None
        cause = replace_marks(unescape(first_line(refusal)), lambda *_: "(image)")
        raise RequestError(f"the chat template rejected the messages: {cause}", "messages")

    def _leaves_out_tools(
        self, conversation: Conversation, variables: Mapping[str, Any], text: str
    ) -> bool:
        """A message can make a template do so, as `/system_override` does SmolLM3's."""
        function = conversation.tools[0].get("function") if conversation.tools else None
        if not isinstance(function, Mapping):
            return False
        # Earlier calls show the name too. A single word passes through any quoting unchanged.
        words = _WORD.findall(str(function.get("description") or ""), 0, _DESCRIPTION_START)
        word = max(words, key=len) if words else str(function.get("name", ""))
        if text.count(word) > str(conversation.messages).count(word):
            return False
        return word not in text or text == self._render_with_images(
            conversation._replace(tools=None), variables
        )

    def _forms(
        self, conversation: Conversation, variables: Mapping[str, Any], adapts: bool
    ) -> Iterator[tuple[Conversation, Mapping[str, Any]]]:
        if not adapts:
            yield conversation._replace(messages=list(self._as_in_vllm(conversation))), variables
        can, variables = self.capabilities, self.efforts.fit(variables)
        yield rewrite(conversation, can, self._tool_format), variables
        # No probe foresees every schema that a template cannot print, nor every order of turns.
        if conversation.tools and can.tools:
            yield rewrite(conversation, replace(can, tools=False), self._tool_format), variables
        plainest = Capabilities(text_content=can.text_content, system=can.system)
        yield rewrite(conversation, plainest, self._tool_format), variables

    def _as_in_vllm(self, conversation: Conversation) -> Iterator[Message]:
        for message in conversation.messages:
            if message["role"] == "developer" and "developer" not in self.literals:
                message = message | {"role": "system"}
            yield message if self._reads_parts else message | {"content": text_of(message)}

    def _render_with_images(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        """Images are marks, in the conversation and in the result."""
        if self.image_roles:
            messages, taken = as_image_parts(conversation.messages, self.image_roles)
            if taken:
                text = self._render(conversation._replace(messages=messages), variables)
                if (marked := restore_marks(text, self._image_placeholder, taken)) is not None:
                    return marked
        return self._render(conversation, variables)

    def _render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        given = {**self._special_tokens, **variables, **conversation._asdict()}
        if self._reads_xml_tools and conversation.tools:
            given["xml_tools"] = conversation.tools
        return render_template(self._compiled, given)

    def _try(self, conversation: Conversation, variables: Mapping[str, Any] = {}) -> str | None:
        if self._probing_seconds > MAX_RENDER_SECONDS:
            return None
        started = time.thread_time()
        try:
            return self._render(conversation, {"add_generation_prompt": True, **variables})
        except Exception:
            return None
        finally:
            self._probing_seconds += time.thread_time() - started


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        is_token: Callable[[str], bool] | None = None,
        image_placeholder: str = "",
        preamble: Sequence[Message] = (),
    ) -> None:
        """`sources` are by name; "default" is used, or "tool_use" when there are tools.

        `preamble` starts each conversation. A client's own system prompt replaces the one in it.
        """
        self._preamble = normalize_messages(preamble) if preamble else []
        self.sources = {name: sources[name] for name in ("default", "tool_use") if name in sources}
        self.dialect = detect_dialect(
            self.sources.values(), tool_call_parser, reasoning_parser, is_token
        )
        self._templates = {
            name: _Template(source, special_tokens, self.dialect.calls, image_placeholder)
            for name, source in self.sources.items()
        }

    def probe(self) -> None:
        """Probes the templates' capabilities now, so that the first request does not wait."""
        for template in self._templates.values():
            _ = template.efforts, template.image_roles

    @property
    def shows_tools(self) -> bool:
        template = self._templates.get("tool_use") or self._templates.get("default")
        return template is not None and template.capabilities.tools

    def render(self, chat: ChatPrompt, adapts: bool = True) -> str:
        """Without `adapts`, the conversation is rewritten only if the template refuses it."""
        template = self._templates.get("tool_use") if chat.tools is not None else None
        template = template or self._templates.get("default")
        if template is None:
            raise RequestError(
                "this model has no chat template; give one with --chat-template, "
                "or use plain completions",
                "messages",
            )
        messages = normalize_messages(chat.messages)
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise RequestError(
                    "continue_final_message needs add_generation_prompt to be false",
                    "continue_final_message",
                )
            _mark_end(messages[-1])
        variables = {**chat.template_kwargs, "add_generation_prompt": chat.add_generation_prompt}
        conversation = Conversation(self._with_preamble(messages), chat.tools, chat.documents)
        text = template.render(conversation, variables, adapts)
        _check_roles(messages, template, text)
        return _cut_at_mark(text) if chat.continue_final_message else text

    def _with_preamble(self, messages: list[Message]) -> list[Message]:
        if not self._preamble:
            return messages
        own = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
        replaces = bool(own) and self._preamble[0]["role"] == "system"
        return [*own, *self._preamble[replaces:], *messages[len(own) :]]


def find_sources(
    folder: Path, tokenizer_config: Mapping[str, Any], override: str | None = None
) -> dict[str, str]:
    """A checkpoint's templates by name. `override` is a file's path, or the template itself."""
    if override is None:
        return checkpoint_sources(folder, tokenizer_config)
    # os.path, because Path's methods raise on text too long to be a file name.
    is_inline = ("{{" in override or "{%" in override) and not os.path.exists(override)  # noqa: PTH110
    source = override if is_inline else read_text(Path(os.path.expanduser(override)))  # noqa: PTH111
    if "{{" not in source and "{%" not in source:
        raise StokerError(f"{override} is not a chat template: it has no Jinja in it")
    return {"default": source}


def _loops_over_content(tree: nodes.Template) -> Iterator[bool]:
    """Yields True for each loop over something called "content", as in a template for parts."""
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
                f"the chat template leaves out messages[{index}], whose role is "
                f"{unescape(role)!r}; use system, user, assistant or tool",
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
