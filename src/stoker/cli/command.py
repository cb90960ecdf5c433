"""What Stoker changes in Typer's commands: the help, the variables, and vLLM's spellings."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from typer.core import TyperCommand, TyperGroup

from stoker.cli.help import format_help
from stoker.cli.options import JSON_OPTIONS, VARIABLE
from stoker.cli.vllm_options import UNUSED_FLAGS

_MODEL, _NAMES, _KEYS = "--model", "--served-model-name", "--api-key"
_ADAPTERS, _DOMAINS = "--lora-modules", "--allowed-media-domains"
_JSON_FLAGS = [f"--{name.replace('_', '-')}" for name in JSON_OPTIONS]


class _Base:
    def __init__(self: Any, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        for flag in self.params:
            if flag.envvar == VARIABLE:
                flag.envvar = VARIABLE.format(flag.name.upper())

    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        # Typer shows nothing for a bare `stoker` unless this method prints, as its own does.
        print(format_help(self, self.get_usage(ctx)))


class CommandGroup(_Base, TyperGroup):
    pass


class Command(_Base, TyperCommand):
    """Takes underscores for dashes, `--model MODEL`, and several values after some flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _respelled(args, self.get_params(ctx)))


def _respelled(words: Sequence[str], parameters: Sequence[Any]) -> list[str]:
    """Rewrites a command line that vLLM's parser takes into one that Typer's does."""
    takes_value = {
        spelling: not each.is_flag
        for each in parameters
        if each.param_type_name == "option"
        for spelling in (*each.opts, *each.secondary_opts)
    }
    is_model_argument = _MODEL not in takes_value and any(p.name == "model" for p in parameters)
    flags: list[str] = []
    arguments: list[tuple[str, str | None]] = []  # each with the flag that it follows
    has_model_flag = False
    last, num_name_flags = None, 0
    for flag in takes_value.keys() & _JSON_FLAGS:
        words = _joined_keys(words, flag)
    rest = iter(words)
    for word in rest:
        if word == "--":
            arguments += [(each, None) for each in rest]
        elif not word.startswith("-") or word == "-":
            arguments.append((word, last))
        else:
            typed, equals, value = word.partition("=")
            last = _usual_spelling(typed)
            is_model = last == _MODEL and is_model_argument
            if not (takes_value.get(last) or is_model):
                flags.append(last + equals + value if last in takes_value else word)
            elif (given := value if equals else next(rest, None)) is None:
                return [*flags, last]  # for the parser to say what is missing
            elif is_model:
                arguments.append((given, None))
                has_model_flag = True
            else:
                flags += [last, given]
                num_name_flags += last == _NAMES

    def take_as_values(of: str, is_value: Callable[[str], bool] = lambda _: True) -> None:
        taken = [(word, flag) for word, flag in arguments if flag == of and is_value(word)]
        flags.extend(part for word, _ in taken for part in (of, word))
        arguments[:] = [each for each in arguments if each not in taken]

    take_as_values(_ADAPTERS, lambda word: "=" in word or word.startswith(("{", "[")))
    if not is_model_argument or any(flag != _DOMAINS for _, flag in arguments):
        take_as_values(_DOMAINS)  # else the model is among them
    if has_model_flag:  # without it, `--api-key KEY MODEL` names a model
        take_as_values(_KEYS)
    # In `--served-model-name NAME MODEL`, and where the flag is repeated, what follows is a model.
    if num_name_flags == 1 and len(arguments) > 1:
        take_as_values(_NAMES)
    return [*flags, "--", *(word for word, _ in arguments)] if arguments else flags


def _joined_keys(words: Sequence[str], flag: str) -> list[str]:
    """vLLM also takes `--speculative-config.method mtp`. All such keys become one JSON object."""
    kept: list[str] = []
    keys: dict[str, Any] = {}
    place, rest = 0, iter(words)
    for word in rest:
        typed, equals, text = word.partition("=")
        stem, _, key = typed.partition(".")
        if word == "--":
            kept += [word, *rest]
        elif not key or stem.replace("_", "-") != flag:
            kept.append(word)
        elif (value := text if equals else next(rest, None)) is None:
            return [*kept, flag]  # for the parser to say what is missing
        else:
            place, inner = len(kept), keys
            *path, key = key.replace("-", "_").split(".")
            for name in path:
                if not isinstance(inner.get(name), dict):
                    inner[name] = {}
                inner = inner[name]
            inner[key] = value
            with suppress(ValueError, RecursionError):
                inner[key] = json.loads(value)
    return [*kept[:place], flag, json.dumps(keys), *kept[place:]] if keys else kept


def _usual_spelling(flag: str) -> str:
    """vLLM also sets one key of a flag's JSON, as in `--compilation-config.mode 3`."""
    flag = flag.replace("_", "-")
    stem = flag.partition(".")[0]
    return stem if stem in UNUSED_FLAGS else flag
