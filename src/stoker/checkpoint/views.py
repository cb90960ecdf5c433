"""A tensor as something to read rows from, whether or not a file holds it in that form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from stoker.core.errors import StokerError

Index = tuple[slice, ...]  # of the leading axes, with no steps


@dataclass(frozen=True)
class View:
    dtype: str  # as safetensors names them
    shape: tuple[int, ...]
    read: Callable[[Index], NDArray[Any]]


def file_views(path: Path) -> dict[str, View]:
    if not path.exists():
        raise StokerError(f"the shard {path} is missing")
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: View(each.get_dtype(), tuple(each.get_shape()), partial(_read, path, name))
                for name, each in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise StokerError(
            f"{path} is cut off or damaged ({error}); download it again "
            "(in a git clone, with `git lfs pull`)"
        ) from None


def _read(path: Path, name: str, index: Index) -> NDArray[Any]:
    # Mapped anew for each read: the pages of a lasting map would count as our memory.
    with safe_open(path, "numpy") as file:
        values: NDArray[Any] = file.get_slice(name)[index]
        return values
