"""From an mmproj file's metadata and tensors to the vision part of a Hugging Face checkpoint."""

import math
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.translation import Translation
from stoker.checkpoint.views import View, Views
from stoker.protocol.errors import StokerError

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers
NUM_CHANNELS = 3


class Tower:
    """A projector type's function takes each stored tensor, and fills in the settings.

    Every tensor's shape is checked here, so that a faulty file is known before the model is loaded.
    """

    def __init__(self, model: Translation, metadata: Metadata, stored: Views, origin: str) -> None:
        self.model = model
        self.metadata = metadata
        self.settings = metadata.under("clip.vision")
        self.origin = origin
        self.stored = dict(stored)  # those that are not taken yet, under the file's names
        self.views: Views = {}  # under Hugging Face's names
        self.config: dict[str, Any] = {}  # all of config.json but its text_config
        self.image_processor: dict[str, Any] = {}
        self.named_tokens: dict[str, str] = {}  # for tokenizer_config.json

    def error(self, what: str) -> StokerError:
        return StokerError(f"{self.origin}: {what}")

    def mismatch(self, why: str) -> StokerError:
        return StokerError(f"{self.origin} is not the vision tower of {self.model.origin}: {why}")

    @property
    def width(self) -> int:
        return self.settings.count("embedding_length")

    @property
    def num_layers(self) -> int:
        return self.settings.count("block_count")

    @property
    def num_heads(self) -> int:
        return self.settings.count("attention.head_count")

    @property
    def head_size(self) -> int:
        if self.width % self.num_heads:
            raise self.error("attention.head_count does not divide embedding_length")
        return self.width // self.num_heads

    @property
    def patch_size(self) -> int:
        return self.settings.count("patch_size")

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """Of the convolution that embeds patches."""
        return self.width, NUM_CHANNELS, self.patch_size, self.patch_size

    @property
    def eps(self) -> float:
        return self.settings.number("attention.layer_norm_epsilon", 1e-6)

    def shape(self, name: str, num_axes: int = 2) -> tuple[int, ...]:
        if name not in self.stored:
            raise StokerError(f"{self.origin} lacks the tensor {name}")
        if len(shape := self.stored[name].shape) != num_axes:
            raise self._misfit(name)
        return shape

    def text_width(self, last_matrix: str, axis: int = 0) -> int:
        """The language model's, which the projector's last matrix must have too."""
        own, wanted = self.shape(last_matrix)[axis], self.model.config["hidden_size"]
        if own != wanted:
            raise self.mismatch(
                f"its output has {own} values a token, and the model takes {wanted}"
            )
        return own

    def take(self, name: str, *shape: int) -> View:
        if self.shape(name, len(shape)) != shape:
            raise self._misfit(name)
        return self.stored.pop(name)

    def move(self, stem: str, module: str, *shape: int, bias: bool = False) -> None:
        """A module's weight, which has that shape, and its bias."""
        self.views[f"{module}.weight"] = self.take(f"{stem}.weight", *shape)
        if bias:
            self.views[f"{module}.bias"] = self.take(f"{stem}.bias", shape[0])

    def token_id(self, token: str) -> int:
        """Makes the token special, as it is in the checkpoint that the file came from."""
        if (found := self.model.vocabulary.make_special(token)) is None:
            raise self.mismatch(f"the model's vocabulary lacks {token}")
        return found

    def describe(self, model_type: str, class_name: str, **settings: Any) -> None:
        self.config = {
            "model_type": model_type,
            "architectures": [f"{class_name}ForConditionalGeneration"],
            "tie_word_embeddings": self.model.config["tie_word_embeddings"],
            **settings,
        }

    def describe_processor(self, class_name: str, resample: int, **settings: Any) -> None:
        mean, std = self._per_channel("image_mean"), self._per_channel("image_std")
        if min(std) <= 0:
            raise self.error("image_std must hold positive numbers")
        self.image_processor = {
            "image_processor_type": f"{class_name}ImageProcessor",
            "do_resize": True,
            "resample": resample,
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": any(mean) or set(std) != {1},
            "image_mean": mean,
            "image_std": std,
            **settings,
        }

    def _per_channel(self, key: str) -> list[float]:
        values = self.settings.array(key, float, NUM_CHANNELS)
        if not all(map(math.isfinite, values)):
            raise self.error(f"{key} must hold finite numbers")
        # The shortest decimals that give the same float32.
        return [float(str(np.float32(value))) for value in values]

    def _misfit(self, name: str) -> StokerError:
        shape = list(self.stored[name].shape)
        return self.error(f"{name} has shape {shape}, which does not fit the metadata")
