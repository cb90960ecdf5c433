"""A chat at a terminal: the line editor, and the commands."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from stoker.protocol.errors import StokerError
from stoker.tools.chat.conversation import Conversation, notify, read_image
from stoker.tools.chat.history import ChatHistory, history_path

_QUOTES = '"""'
_IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif")
_HELP = f"""\
/clear        Start over
/system TEXT  Set the system prompt. With no text, remove it
/image PATH   Attach an image to the next message, as dropping its file here does
/exit         Leave, as do /bye and Ctrl-D
{_QUOTES}           Begin and end a message of several lines. Alt-Enter also adds a line
Ctrl-C        Stop the answer, or empty the line
Up, Ctrl-R    Recall or search earlier messages. Those that begin with a space are not saved"""


def chat_at_terminal(conversation: Conversation, keeps_history: bool) -> None:
    history = ChatHistory(history_path() if keeps_history else None)
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        history=history,
        key_bindings=_key_bindings(),
        output=create_output(always_prefer_tty=True),
        enable_suspend=True,
    )
    conversation.shows_reasoning = True
    notify(f"Chatting with {conversation.model.name}. /help lists the commands, and Ctrl-D leaves.")
    if history.path is not None:
        notify(f"Your messages are saved in {history.path}, unless you pass --no-history.")
    while True:
        try:
            text = session.prompt()
            while _is_open(text):  # on a dumb terminal, where the keys are not bound
                text += "\n" + session.prompt()
            if not _handle(conversation, text):
                return
        except EOFError:
            return
        except KeyboardInterrupt:
            notify("(/exit or Ctrl-D leaves)")
        except StokerError as error:
            notify(f"error: {error}")


def _key_bindings() -> KeyBindings:
    """Enter sends. A paste arrives whole, and its line breaks are no key presses."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        if _is_open((buffer := event.current_buffer).text):
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys


def _is_open(text: str) -> bool:
    rest = text.strip().removeprefix("/system").lstrip()
    return rest.startswith(_QUOTES) and _QUOTES not in rest[len(_QUOTES) :]


def _unquoted(text: str) -> str:
    """The first line keeps its indentation if others follow, as in pasted code."""
    if (bare := text.strip()).startswith(_QUOTES) and bare[len(_QUOTES) :].endswith(_QUOTES):
        text = bare[len(_QUOTES) : -len(_QUOTES)]
    return text.lstrip("\n").rstrip() if "\n" in text.strip() else text.strip()


def _handle(conversation: Conversation, text: str) -> bool:
    """Returns whether to go on. Whatever is no command is a message, as /no_think must be."""
    match text.strip().split(maxsplit=1):
        case []:
            pass
        case ["/exit" | "/bye"]:
            return False
        case ["/help" | "/?"]:
            notify(_HELP)
        case ["/clear"]:
            conversation.clear()
            notify("(starting over)")
        case ["/system", *given]:
            conversation.system_prompt = _unquoted("".join(given))
            notify(f"(the system prompt is {'set' if conversation.system_prompt else 'removed'})")
        case ["/image"]:
            raise StokerError("/image needs the path of a file")
        case ["/image", given_path]:
            _attach(conversation, _as_path(given_path))
        case _ if _is_dropped_image(path := _as_path(text.strip())):
            _attach(conversation, path)
        case _ if message := _unquoted(text):
            conversation.say(message)
    return True


def _attach(conversation: Conversation, path: str) -> None:
    conversation.images.append(read_image(Path(path)))
    notify(f"({path} is attached to the next message)")


def _as_path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if len(text) < os.pathconf("/", "PC_PATH_MAX") and not os.path.exists(text):  # noqa: PTH110
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return text


def _is_dropped_image(path: str) -> bool:
    is_named_so = path.startswith("/") and path.lower().endswith(_IMAGE_ENDINGS)
    return is_named_so and os.path.isfile(path)  # noqa: PTH113 (never raises)
