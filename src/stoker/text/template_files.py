"""Finds a checkpoint's chat templates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.protocol.errors import StokerError
from stoker.text.tekken.chat_template import chat_template
from stoker.text.tekken.file import TEKKEN_FILE, TekkenHeader, read_tekken
from stoker.utils.files import read_json, read_text


def checkpoint_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Jinja sources by name."""
    sources = _written_sources(folder, tokenizer_config)
    # Mistral Small 3 and 3.1 were trained on tools, but their templates show none.
    if any("tools" in each for each in sources.values()):
        return sources
    path = folder / TEKKEN_FILE
    if path.exists() and (source := chat_template(read_tekken(path, TekkenHeader))):
        return sources | {"tool_use" if sources else "default": source}
    return sources


def _written_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """From the first place that has any."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    if configured := tokenizer_config.get("chat_template"):
        return _by_name(configured, "tokenizer_config.json")
    # Mistral Small 3.1 has one only for its image processor.
    if configured := read_json(folder / "chat_template.json", optional=True).get("chat_template"):
        return _by_name(configured, "chat_template.json")
    # Qwen4 lays conversations out in code of its own, and keeps this for those that run none.
    if (path := folder / "tokenizer-compat/chat_template.jinja").exists():
        return {"default": read_text(path)}
    return {}


def _by_name(configured: Any, file: str) -> dict[str, str]:
    if isinstance(configured, str):
        return {"default": configured}
    try:
        return {entry["name"]: str(entry["template"]) for entry in configured}
    except (KeyError, TypeError):
        raise StokerError(f"{file}: chat_template is malformed") from None
