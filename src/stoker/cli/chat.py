"""`stoker chat`."""

import re
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.options import with_engine_options
from stoker.core.config import EngineConfig
from stoker.core.errors import RequestError
from stoker.core.request import ChatPrompt, GenerationRequest
from stoker.core.sampling import SamplingParams

if TYPE_CHECKING:
    from stoker.workers.llm.text_engine import TextEngine

# A model's output must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_engine_options
def chat(
    config: EngineConfig,
    system_prompt: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in an answer.", min=1)] = None,
) -> None:
    """Chat with a model in the terminal."""
    from stoker.api.loading import load_text_engine

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    engine = load_text_engine(config)
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    history = opening
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print("/clear starts over, Ctrl-C stops an answer, /exit or Ctrl-D leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_terminal else "").strip()) != "/exit":
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    reply = _answer(engine, GenerationRequest([ChatPrompt(asked)], params))
                    history = [*asked, {"role": "assistant", "content": reply}]
                except RequestError as error:
                    print(f"error: {error}", file=sys.stderr)


def _answer(engine: "TextEngine", request: GenerationRequest) -> str:
    reply = ""
    with suppress(KeyboardInterrupt), closing(engine.run([request])) as deltas:
        for _, delta in deltas:
            reply += delta.text
            print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
    print()
    return reply
