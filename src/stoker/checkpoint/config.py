"""Typed access to config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

_OUTER_KEYS = (
    "model_type",
    "architectures",
    "tie_word_embeddings",
    "eos_token_id",
    "quantization_config",
)
ADAPTER_CONFIG_FILE = "adapter_config.json"
_MODELOPT_FILE = "hf_quant_config.json"


class Config:
    """A null value counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str = "config.json") -> None:
        self.values = values
        self._origin = origin

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Also heeds the files beside it that change what the weights mean."""
        _refuse_adapter(folder)
        if not (folder / "config.json").exists():
            raise StokerError(f"{folder} has no config.json, so it is no Hugging Face checkpoint")
        config = cls(read_json(folder / "config.json"))
        if config.language_model().get("quantization_config"):
            return config
        modelopt = Config(read_json(folder / _MODELOPT_FILE, optional=True), _MODELOPT_FILE)
        # With no algorithm, only the KV cache has scales.
        if modelopt.section("quantization").get("quant_algo", modelopt.get("quant_algo")):
            return config.with_values(quantization_config={"quant_method": "modelopt"})
        return config

    def with_defaults(self, **defaults: Any) -> Self:
        return type(self)({**defaults, **self.values}, self._origin)

    def with_values(self, **values: Any) -> Self:
        return type(self)({**self.values, **values}, self._origin)

    def language_model(self) -> Self:
        """Of a multimodal checkpoint, the text part. Any other is returned as it is."""
        outer = {key: value for key, value in self.values.items() if value is not None}
        kept = {key: outer[key] for key in _OUTER_KEYS if key in outer}
        return type(self)(
            {**self.values, **self.section("text_config").values, **kept}, self._origin
        )

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self._invalid(key, value, "a positive integer")
        return value

    def nullable(self, key: str) -> int | None:
        """A count where null means "off"."""
        return None if self.get(key) is None else self.count(key)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            raise self._invalid(key, value, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self._invalid(key, value, "true or false")
        return value

    def items(self, key: str, length: int, kinds: tuple[type, ...]) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != length or set(map(type, value)) - {*kinds}:
            raise StokerError(
                f"{self._origin}: {key} must be a list of {length} {kinds[0].__name__}s"
            )
        return value

    def section(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, value, "an object")
        return type(self)(value, self._origin)

    def _invalid(self, key: str, value: object, expected: str) -> StokerError:
        if value is None:
            return StokerError(f"{self._origin} lacks {key}")
        return StokerError(f"{self._origin}: {key} must be {expected}, not {value!r}")


def _refuse_adapter(folder: Path) -> None:
    if not (folder / ADAPTER_CONFIG_FILE).exists():
        return
    advice = "give it to a language model, as in `stoker serve BASE --lora-modules NAME=ADAPTER`"
    if (folder / "config.json").exists():
        raise StokerError(
            f"the checkpoint holds a PEFT adapter beside a model's files: {advice}, or serve a "
            f"copy without {ADAPTER_CONFIG_FILE} to get the other weights alone"
        )
    raise StokerError(f"the checkpoint is a PEFT adapter, where a whole model is needed: {advice}")
