"""Small tekken.json files, of any version."""

import base64
import json

_NAMES = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]
"""
_ADDED_IN = {13: ["[THINK]", "[/THINK]"], 15: ["[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"]}
NUM_SPECIAL = 30
# After the 256 bytes. No merges lead to "xyz", and the last is past the model's vocabulary.
WORDS = [b"bc", b"ab", b"abc", b" a", b"aB", b"12", b"xyz", "é".encode(), b"cd"]


def tekken(version, words=WORDS, pattern=r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"):
    tokens = [*(bytes([byte]) for byte in range(256)), *words]
    config = {"pattern": pattern, "version": f"v{version}", "num_vocab_tokens": len(tokens)}
    config["default_num_special_tokens"] = NUM_SPECIAL
    config["default_vocab_size"] = NUM_SPECIAL + len(tokens) - 1
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    file = {"config": config, "vocab": vocab}
    if version > 7:
        added = (name for since, names in _ADDED_IN.items() if since <= version for name in names)
        file["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate([*_NAMES.split(), *added])
        ]
    if version >= 15:
        effort = {"type": "enum", "accepts_none": True, "default": "none"}
        file["model_settings_builder"] = {"reasoning_effort": effort | {"values": ["none", "high"]}}
    return file


def save_tekken(folder, file):
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(file))
    return folder
