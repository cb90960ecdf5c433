"""Works out the form of a request's answers: the grammar to hold them to, and how to parse them."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt, GenerationRequest, Prompt
from stoker.protocol.structured_outputs import callable_tools
from stoker.text.renderer import Renderer
from stoker.text.structured_outputs.matcher import GrammarCompiler, LLGuidanceMatcher
from stoker.text.tool_parsers.formats import PLAIN, ReasoningFormat
from stoker.text.tool_parsers.grammar import build_grammar
from stoker.text.tool_parsers.parser import OutputSpec, Thinking

logger = logging.getLogger(__name__)

_TAIL_TOKENS = 32  # of a prompt: enough for a tag and the whitespace after it


class OutputFormat(NamedTuple):
    spec: OutputSpec
    grammar: LLGuidanceMatcher | None  # to be copied for each choice
    kept_ids: Collection[int]  # special tokens that must reach the parser


class OutputFormats:
    """Safe to call from several threads."""

    def __init__(self, renderer: Renderer, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer = renderer.tokenizer
        self.dialect = renderer.dialect
        # Where the template leaves tools out, the prompt lists them and asks for this format.
        self._calls = self.dialect.calls or (None if renderer.template.shows_tools else PLAIN)
        self._markup_ids = self._special_ids(self.dialect.markup)
        own_ends = self._special_ids(self.dialect.calls.end_tokens if self.dialect.calls else ())
        self.end_ids = frozenset(
            [*end_ids, *(each for each in own_ends if each < renderer.vocab_size)]
        )
        self.compiler = GrammarCompiler(
            tokenizer, renderer.vocab_size, self.end_ids, self._markup_ids
        )
        self._has_warned = False

    def warm_up(self) -> None:
        """Indexing the vocabulary holds up every stream, so no request is left to set it off."""
        self.compiler.prepare()

    def choose(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        token_ids: list[int],
        compiled: dict[str, LLGuidanceMatcher],
    ) -> OutputFormat:
        """`compiled` is shared by a request's prompts, so that each grammar is built once."""
        structure, use = request.params.structured_outputs, request.tool_use
        spec = OutputSpec(is_structured=structure is not None)
        if isinstance(prompt, ChatPrompt):
            if reasoning := self.dialect.reasoning:
                thinking = self._thinking(reasoning, prompt, token_ids)
                spec = replace(spec, thinking=thinking, reasoning=reasoning)
            if use is not None:
                tools, must_call = callable_tools(prompt.tools or (), use), use.is_required
                calls = self._calls or (PLAIN if must_call else None)
                spec = replace(spec, calls=calls, tools=tools, must_call=must_call)
                if calls is None:
                    self._warn_once()
        matcher = None
        if structure is not None or spec.calls is not None:
            if (key := repr(spec)) not in compiled:
                is_parallel = use is not None and use.is_parallel and use.name is None
                compiled[key] = self._compile(spec, structure, is_parallel)
            matcher = compiled[key]
        return OutputFormat(
            spec, matcher, self._markup_ids if matcher or spec.thinking != "no" else ()
        )

    def _compile(
        self, spec: OutputSpec, structure: Mapping[str, Any] | None, is_parallel: bool
    ) -> LLGuidanceMatcher:
        compiler = self.compiler
        build = partial(
            build_grammar, spec, structure, is_parallel, compiler.to_lark, compiler.probe
        )
        param = "tools" if structure is None or spec.must_call else "structured_outputs"
        grammar = build()
        try:
            return compiler.compile(grammar, param)
        except RequestError:
            # A tool that is not strict never fails a request, so its schema goes unenforced.
            if (looser := build(binds_lenient_tools=False)) == grammar:
                raise
            return compiler.compile(looser, param)

    def _special_ids(self, texts: Collection[str]) -> set[int]:
        encoded, tokenizer = {text.encode() for text in texts}, self._tokenizer
        return {
            each
            for each in tokenizer.special_ids
            if tokenizer.uncached_token_bytes(each) in encoded
        }

    def _thinking(
        self, reasoning: ReasoningFormat, prompt: ChatPrompt, token_ids: list[int]
    ) -> Thinking:
        tail = self._tokenizer.decode(token_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(reasoning.begin):
            return "is"
        return "no" if tail.endswith(reasoning.end) or prompt.continue_final_message else "may"

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The chat template has no known format for tool calls, so the model calls tools "
                "only when tool_choice requires it"
            )
