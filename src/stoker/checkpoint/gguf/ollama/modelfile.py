"""Puts what an Ollama manifest asks for into a model's small files."""

from typing import Any

from gguf import TokenType

from stoker.checkpoint.generation import PRESETS_KEY
from stoker.checkpoint.gguf.vocabulary import Vocabulary
from stoker.checkpoint.ollama.chat_formats import builtin_format, foreign_markup
from stoker.checkpoint.ollama.manifests import Modelfile
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.request import PREAMBLE_KEY, PRESETS
from stoker.protocol.sampling_params import MAX_PENALTY_WINDOW, SamplingParams

_OLLAMAS_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_SAMPLING_KEYS = {key: key for key in (*_OLLAMAS_DEFAULTS, "min_p")} | {
    "repeat_penalty": "repetition_penalty"
}
_OLLAMAS_WINDOW = 64  # tokens, which its penalties count
# These say how Ollama runs a model, or when it cuts a prompt, which Stoker never does.
_OF_THE_RUNNER = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    *("use_mlock", "numa", "low_vram", "f16_kv", "num_gqa", "draft_num_predict"),
}
_ADVICE = "--chat-template gives another"


def apply_modelfile(
    modelfile: Modelfile,
    vocabulary: Vocabulary,
    generation: dict[str, Any],
    tokenizer_config: dict[str, Any],
) -> list[str]:
    """Changes the two configs, and returns a warning for each thing that is not as in Ollama."""
    system = [{"role": "system", "content": modelfile.system}] if modelfile.system else []
    history = [
        {key: each.get(key, "") for key in ("role", "content")} for each in modelfile.messages
    ]
    if system or history:
        tokenizer_config[PREAMBLE_KEY] = [*system, *history]
    warnings = [
        _apply_parameters(modelfile.parameters, vocabulary, generation),
        _choose_template(modelfile, vocabulary, tokenizer_config),
    ]
    return [warning for warning in warnings if warning]


def _apply_parameters(
    parameters: dict[str, Any], vocabulary: Vocabulary, generation: dict[str, Any]
) -> str | None:
    sampling = {own: parameters[key] for key, own in _SAMPLING_KEYS.items() if key in parameters}
    presets = {key: parameters[key] for key in PRESETS if key in parameters}
    if presets.get("seed") == -1:
        del presets["seed"]
    if (window := presets.pop("repeat_last_n", _OLLAMAS_WINDOW)) == 0:
        sampling["repetition_penalty"] = 1
        presets |= {"presence_penalty": 0, "frequency_penalty": 0}
    elif window in range(1, MAX_PENALTY_WINDOW + 1):  # with any other, they count all
        presets["repeat_last_n"] = window
    limit = parameters.get("num_predict")
    limit = None if limit in (0, -1, -2) else limit
    try:
        stop = SamplingParams(**sampling, **presets, max_tokens=limit).stop
    except RequestError as error:
        raise StokerError(f"a PARAMETER of its Modelfile is not supported: {error}") from None
    # A special token is left out of the text, so only its id can end an answer.
    added = vocabulary.added_ids()
    ids = {vocabulary.tokens[at]: at for at in added if vocabulary.types[at] == TokenType.CONTROL}
    stop_ids = (*generation["eos_token_id"], *(ids[text] for text in stop if text in ids))
    generation["eos_token_id"] = list(dict.fromkeys(stop_ids))
    presets["stop"] = [text for text in stop if text not in ids]
    generation |= _OLLAMAS_DEFAULTS | generation | sampling
    generation |= {
        "max_new_tokens": limit,
        PRESETS_KEY: {k: v for k, v in presets.items() if v != []},
    }
    unused = parameters.keys() - {*_SAMPLING_KEYS, *PRESETS, *_OF_THE_RUNNER, "num_predict"}
    return (
        f"these parameters of its Modelfile are not used: {sorted(unused)!r:.200}"
        if unused
        else None
    )


def _choose_template(
    modelfile: Modelfile, vocabulary: Vocabulary, tokenizer_config: dict[str, Any]
) -> str | None:
    """A Go template is never run."""
    if jinja := tokenizer_config.get("chat_template"):
        named = vocabulary.named_tokens().values()
        foreign = foreign_markup(modelfile.template, str(jinja), named)
        if not (foreign or modelfile.has_own_template):
            return None
        which = f", which has {', '.join(foreign[:3])!r}," if foreign else ""
        return (
            f"the TEMPLATE of its Modelfile{which} is in Go, and is not used; chats follow the "
            f"model's own Jinja template, and {_ADVICE}"
        )
    chosen = builtin_format(modelfile.template, set(vocabulary.tokens), vocabulary.architecture)
    if chosen is None:
        return (
            "it has no Jinja chat template, and Ollama's Go templates are not used, so it only "
            "completes text; --chat-template gives it one"
        )
    tokenizer_config["chat_template"] = chosen.source
    return (
        "it has no Jinja chat template, and Ollama's Go templates are not used; chats follow "
        f"Stoker's own template for {chosen.title}, and {_ADVICE}"
    )
