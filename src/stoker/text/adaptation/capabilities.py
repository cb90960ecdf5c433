"""What a chat template can show."""

from dataclasses import dataclass
from typing import Literal

# How an assistant's text, given in one message with calls, reaches the prompt.
#   beside:    as it is.
#   before:    in a message of its own, which keeps the reasoning.
#   own turn:  likewise, with a user's turn after it, for templates that count turns.
TextWithCalls = Literal["beside", "before", "own turn"]
# How a template reads a call.
#   object:    from `tool_calls`, with its arguments as an object.
#   text:      likewise, with its arguments as JSON text.
#   metadata:  as an assistant's message with the name in `metadata` and the arguments as content.
CallForm = Literal["object", "text", "metadata"]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults are what any template takes: users and assistants in turn, with only text."""

    # Content.
    text_content: bool = True  # else it reads only lists of parts
    roles_with_parts: frozenset[str] = frozenset()  # the others' parts are joined
    thinking_chunks: bool = False  # it reads reasoning only from a part of the content
    # Turns.
    repeated_user: bool = False
    repeated_assistant: bool = False
    assistant_first: bool = False
    without_user: bool = False  # no message at all is the user's
    empty_turns: bool = False
    # System messages.
    system: bool = False
    developer: bool = False
    system_at_any_end: bool = True  # also when the last message is not the user's
    repeated_system: bool = False  # at the start
    late_system: bool = False
    # Tools and documents.
    tools: bool = False
    functions_field: bool = False  # it reads tools only from `functions` in the first message
    bare_tools: bool = False  # without a description or parameters
    typed_defaults: bool = False  # in a schema, a `default` that is not a string
    documents: bool = False
    # Calls and results.
    calls: bool = False
    call_form: CallForm = "object"
    results: bool = False
    result_role: str = "tool"
    any_call_id: bool = False  # else nine letters and digits
    parallel_calls: bool = False
    text_with_open_calls: TextWithCalls = "before"  # the assistant has not answered since
    text_with_past_calls: TextWithCalls = "before"
    reasoning_with_text_and_calls: bool = False  # all three in one message
    unanswered_calls: bool = False
    stray_results: bool = False  # tool results that follow no matching call
    user_after_result: bool = False
