"""What a chat template can show."""

from dataclasses import dataclass
from typing import Literal

# How an assistant's text, given in one message with calls, reaches the prompt.
#   beside:    as it is.
#   before:    in a message of its own, which keeps the reasoning.
#   own turn:  likewise, with a user's turn after it, for templates that count turns.
TextWithCalls = Literal["beside", "before", "own turn"]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults are those of a template that shows everything."""

    # Content.
    text_content: bool = True  # else it reads only lists of parts
    roles_with_parts: frozenset[str] = frozenset()  # the others' parts are joined
    # Turns.
    repeated_user: bool = True
    repeated_assistant: bool = True
    assistant_first: bool = True
    without_user: bool = True  # no message at all is the user's
    empty_turns: bool = True
    # System messages.
    system: bool = True
    developer: bool = True
    system_at_any_end: bool = True  # also when the last message is not the user's
    repeated_system: bool = True  # at the start
    late_system: bool = True
    # Tools and documents.
    tools: bool = True
    bare_tools: bool = True  # without a description or parameters
    typed_defaults: bool = True  # in a schema, a `default` that is not a string
    documents: bool = True
    # Calls and results.
    calls: bool = True
    results: bool = True
    any_call_id: bool = True  # else nine letters and digits
    parallel_calls: bool = True
    text_with_open_calls: TextWithCalls = "beside"  # the assistant has not answered since
    text_with_past_calls: TextWithCalls = "beside"
    reasoning_with_text_and_calls: bool = True  # all three in one message
    unanswered_calls: bool = True
    stray_results: bool = True  # tool results that follow no matching call
    user_after_result: bool = True


# Users and assistants in turn, with text and nothing else: what any template takes.
PLAINEST = Capabilities(
    repeated_user=False,
    repeated_assistant=False,
    assistant_first=False,
    without_user=False,
    empty_turns=False,
    system=False,
    developer=False,
    system_at_any_end=True,
    repeated_system=False,
    late_system=False,
    tools=False,
    bare_tools=False,
    typed_defaults=False,
    documents=False,
    calls=False,
    results=False,
    any_call_id=False,
    parallel_calls=False,
    text_with_open_calls="before",
    text_with_past_calls="before",
    reasoning_with_text_and_calls=False,
    unanswered_calls=False,
    stray_results=False,
    user_after_result=False,
)
