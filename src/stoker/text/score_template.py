"""A reranker's template, which makes one prompt of a query and a document."""

import re
from collections.abc import Mapping
from typing import Any

from stoker.protocol.errors import RequestError, StokerError, first_line
from stoker.text.control_tokens import escape_open_tag, unescape
from stoker.text.sandbox import compile_template, render_template
from stoker.text.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on. Its first revisions have it only in the model card.
QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages | length > 2 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)

# Digits pass through whatever a template does to text.
_QUERY, _DOCUMENT, _INSTRUCTION = "7100017", "7200027", "7300037"
_TELLING_LENGTH = 48  # characters of a prompt's start, with which no real query begins


def names_pair_roles(source: str) -> bool:
    return all(re.search(f"""["']{role}["']""", source) for role in ("query", "document"))


class ScoreTemplate:
    """It is given messages as sentence-transformers and vLLM give them.

    Their roles are `system`, if there is an instruction, then `query` and `document`.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any],
        *,
        adds_special_tokens: bool,
        parse_special_tokens: bool,
    ) -> None:
        """`adds_special_tokens` has no effect if the template writes the first token itself."""
        self._template = compile_template(source)
        self._variables = {**tokenizer.special_tokens, "add_generation_prompt": False, **variables}
        self._controls = tokenizer.control_tokens(lambda tag: tag in source)
        self._escapes = not parse_special_tokens
        self._in_parts = False
        if not (probe := self._probe("")):
            self._in_parts = True
            probe = self._probe("")
        if not probe:
            raise StokerError(
                "the chat template does not show messages with the roles query and document, "
                "which a reranker's must; give one with --chat-template"
            )
        self.takes_instruction = _INSTRUCTION in self._probe(_INSTRUCTION)
        self._opening = probe.partition(_QUERY)[0].partition(_DOCUMENT)[0][:_TELLING_LENGTH]
        bos = tokenizer.special_tokens.get("bos_token")
        self._adds_special_tokens = adds_special_tokens and not (bos and probe.startswith(bos))

    def check_query(self, query: str) -> None:
        """Clients of a server that has no template put the prompt around their texts themselves."""
        if len(self._opening) == _TELLING_LENGTH and query.startswith(self._opening):
            raise RequestError(
                "the query begins with this model's prompt, which would then be there twice; "
                "send the query and the documents alone",
                "query",
            )

    def encode(self, query: str, document: str, instruction: str) -> list[int]:
        texts = [query, document, instruction]
        if self._escapes:
            texts = [escape_open_tag(self._controls.escape(text)) for text in texts]
        try:
            prompt = self._render(*texts)
        except RequestError as error:  # past the sandbox's limit of time or length
            raise RequestError(str(error), "documents") from None
        except Exception as error:  # a template can fail in any way that Python can
            cause = unescape(first_line(error))
            raise RequestError(
                f"the chat template rejected the pair: {cause}", "documents"
            ) from None
        return self._controls.encode(prompt, self._adds_special_tokens)

    def _probe(self, instruction: str) -> str:
        """A prompt that shows a query and a document, or else nothing."""
        try:
            prompt = self._render(_QUERY, _DOCUMENT, instruction)
        except Exception:
            return ""
        return prompt if _QUERY in prompt and _DOCUMENT in prompt else ""

    def _render(self, query: str, document: str, instruction: str) -> str:
        turns = [("system", instruction)] * bool(instruction)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in [*turns, ("query", query), ("document", document)]
        ]
        named = {"instruction": instruction} if instruction else {}
        return render_template(self._template, {**self._variables, **named, "messages": messages})
