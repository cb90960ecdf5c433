"""Reading the small text files that users edit."""

import json
from pathlib import Path
from typing import Any

from stoker.protocol.errors import StokerError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StokerError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file; empty if the file is optional and absent."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StokerError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StokerError(f"{path} must hold a JSON object")
    return value
