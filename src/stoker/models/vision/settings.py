"""An image processor's settings, from the files that transformers saves and from the operator.

Where the files are silent, a family's published checkpoints give the value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers

_FILTERS = range(6)
_MAX_SIDE = 8192  # pixels
_CHANNELS = 3


class ProcessorSettings:
    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        processor, own, tokenizer = (
            Config(read_json(folder / name, optional=True), name)
            for folder, name in [
                (checkpoint.folder, "processor_config.json"),
                (checkpoint.folder, "preprocessor_config.json"),
                (checkpoint.tokenizer_folder, "tokenizer_config.json"),
            ]
        )
        saved = {**processor.values, **own.values, **processor.section("image_processor").values}
        self._config = Config(saved | dict(overrides), "the image processor's settings")
        self._tokens = {**tokenizer.values, **processor.values}
        if isinstance(named := tokenizer.get("extra_special_tokens"), dict):
            self._tokens |= named
        self._overrides = overrides
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Config:
        """The settings, for reading that key."""
        self._read.add(key)
        return self._config

    def check_overrides(self) -> None:
        if unread := self._overrides.keys() - self._read:
            raise StokerError(
                f"--mm-processor-kwargs has {min(unread)}, but this model takes only "
                f"{', '.join(sorted(self._read))}"
            )

    def token(self, name: str, default: str) -> str:
        token = self._tokens.get(name)
        return token if isinstance(token, str) and token else default

    def edge(self, key: str, default: int) -> int:
        """A `longest_edge`, in pixels."""
        edge = self[key].section(key).count("longest_edge", default)
        if edge > _MAX_SIDE:
            raise StokerError(f"images may be resized to at most {_MAX_SIDE} pixels, not {edge}")
        return edge

    def area(self, key: str, edge: str, default: int) -> int:
        """Qwen's limits have two names each. The operator's wins, by whichever name."""
        size = self["size"].section("size")
        is_overridden = "size" in self._overrides and key not in self._overrides and size.get(edge)
        area = size.count(edge, default)
        area = area if is_overridden else self[key].count(key, area)
        if area > _MAX_SIDE**2:
            raise StokerError(f"{key} may be at most {_MAX_SIDE**2}, not {area}")
        return area

    def refuse(self, key: str, default: bool) -> None:
        """For a switch that must keep its default."""
        if self[key].flag(key, default) != default:
            raise StokerError(f"an image processor with {key} {not default} is not supported")

    def pixels(
        self, resample: int, mean: Sequence[float], std: Sequence[float], normalizes: bool = True
    ) -> dict[str, Any]:
        """The fields that every processor has, for resizing and normalising."""
        self.refuse("do_resize", True)
        resample = self["resample"].get("resample", resample)
        if type(resample) is not int or resample not in _FILTERS:
            raise StokerError(f"the image processor's resample {resample!r} is not supported")
        factor = self["rescale_factor"].number("rescale_factor", 1 / 255)
        factor = factor if self["do_rescale"].flag("do_rescale", True) else 1
        mean, std = self._channels("image_mean", mean), self._channels("image_std", std)
        if not self["do_normalize"].flag("do_normalize", normalizes):
            mean, std = [0] * _CHANNELS, [1] * _CHANNELS
        if not all(std):
            raise StokerError("the image processor's image_std must not be 0")
        return {
            "resample": resample,
            "scales": tuple(factor / each for each in std),
            "shifts": tuple(-one / other for one, other in zip(mean, std, strict=True)),
        }

    def _channels(self, key: str, default: Sequence[float]) -> list[float]:
        given = self[key].get(key, list(default))
        listed = [given] * _CHANNELS if type(given) in (int, float) else given
        return self._config.with_values(**{key: listed}).items(key, _CHANNELS, (float, int))
