"""`stoker chat`."""

import io
import logging
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.help import Group
from stoker.cli.options import option, with_engine_options
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError
from stoker.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stoker.tools.chat.conversation import Conversation
    from stoker.tools.chat.models import ChatModel

logger = logging.getLogger(__name__)

_MODEL_HELP = (
    "A Hugging Face name, a folder or a GGUF file. With --url, a name there; by default, the first."
)
_INTERRUPTED = 130


@with_engine_options
def chat(
    config: EngineConfig,
    model: Annotated[str | None, typer.Argument(help=_MODEL_HELP, envvar="STOKER_MODEL")] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", help="A running server or router, to chat with.", metavar="URL"),
    ] = None,
    model_name: Annotated[
        str | None, typer.Option(help="vLLM's flag for MODEL.", metavar="NAME")
    ] = None,
    api_key: Annotated[str | None, option(Group.OPTIONS, "The server's API key.", "KEY")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in an answer.", min=1)] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for the first message. Repeat it.")
    ] = None,
    quick: Annotated[
        str | None, typer.Option("--quick", "-q", help="Answer this one message, and exit.")
    ] = None,
    stats: Annotated[bool, typer.Option(help="Show each answer's speed.")] = False,
    history: Annotated[
        bool, option(Group.OPTIONS, "Save what is typed at a terminal, for later chats to recall.")
    ] = True,
) -> None:
    """Chat with a model in the terminal."""
    from stoker.tools.chat.conversation import Conversation, printable, read_image

    name = model_name or model
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    images = list(map(read_image, image or ()))
    # A wrong locale then costs one refused line or a "?", rather than the conversation.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        answerer = _open_model(config, name, url, api_key, params)
        conversation = Conversation(answerer, system_prompt, stats)
        conversation.images = images
        if quick is not None:
            if not conversation.ask(quick):
                raise typer.Exit(_INTERRUPTED)
        elif sys.stdin.isatty():
            from stoker.tools.chat.terminal import chat_at_terminal

            chat_at_terminal(conversation, history)
        else:
            _chat_from_pipe(conversation)
    except StokerError as error:  # it may be a server's
        raise StokerError(printable(str(error))) from None


def _open_model(
    config: EngineConfig,
    name: str | None,
    url: str | None,
    api_key: str | None,
    params: SamplingParams,
) -> "ChatModel":
    if url is not None:
        from stoker.tools.chat.remote import RemoteModel

        if replace(config, cache_dir=None) != EngineConfig():
            logger.warning("The flags and variables that load a model have no effect with --url")
        return RemoteModel(url, name, api_key, params)
    if not name:
        raise typer.BadParameter("give a MODEL, or --url for a running server")

    from stoker.runtime.loader import load_llm_engine
    from stoker.tools.chat.models import LocalModel

    return LocalModel(name, load_llm_engine(replace(config, model=name)), params)


def _chat_from_pipe(conversation: "Conversation") -> None:
    """Each line is a message. It may be anyone's text, so no line can name a file to read."""
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input().strip()) != "/exit":
            if line == "/clear":
                conversation.clear()
            elif line:
                conversation.say(line)
