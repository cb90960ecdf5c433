"""`stoker chat`."""

import io
import re
import sys
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.options import MODEL_HELP, with_engine_options
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stoker.runtime.generation.llm_engine import LLMEngine

# A model's output must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_engine_options
def chat(
    config: EngineConfig,
    model: Annotated[str, typer.Argument(help=MODEL_HELP, envvar="STOKER_MODEL")],
    system_prompt: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in an answer.", min=1)] = None,
) -> None:
    """Chat with a model in the terminal."""
    from stoker.runtime.loader import load_llm_engine

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    engine = load_llm_engine(replace(config, model=model))
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    history = opening
    is_terminal = sys.stdin.isatty()
    # A wrong locale then costs one refused line or a "?", rather than the conversation.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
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
                    is_full = error.code == "context_length_exceeded" and history != opening
                    hint = "; /clear starts over" if is_full else ""
                    print(f"error: {error}{hint}", file=sys.stderr)


def _answer(engine: "LLMEngine", request: GenerationRequest) -> str:
    reply, finish_reason = "", None
    with suppress(KeyboardInterrupt), closing(engine.run([request])) as deltas:
        for _, delta in deltas:
            reply, finish_reason = reply + delta.text, delta.finish_reason
            print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
    print(flush=True)
    if finish_reason == "length":
        print("(the answer stopped at the token limit)", file=sys.stderr)
    return reply
