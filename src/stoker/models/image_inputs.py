"""How a decoder takes images: as step inputs that stand in for the embeddings of some tokens."""

from dataclasses import dataclass

from stoker.checkpoint.config import Config
from stoker.models.ops import Ops, StepInput, Value

IS_TEXT = StepInput("is text", 1, default=1)


@dataclass(frozen=True)
class ImageInputs:
    """A tower's output has a run of `width` columns for each of `parts`."""

    width: int
    num_deep: int = 0  # further runs, of which each is added after one of the first layers
    has_axes: bool = False  # a token's position is a time, a row and a column
    stand_in_token: int = 0  # the id that the model is given for an image token

    @property
    def parts(self) -> list[StepInput]:
        return [StepInput(f"image {at}", self.width) for at in range(1 + self.num_deep)]

    def embed(self, ops: Ops[Value], text: Value, scale: float = 1) -> Value:
        kept = ops.multiply(text, ops.step_input(IS_TEXT))
        return ops.add(kept, ops.step_input(self.parts[0]), scale)

    def after_layer(self, ops: Ops[Value], x: Value, layer: int) -> Value:
        return ops.add(x, ops.step_input(self.parts[layer + 1]), 1) if layer < self.num_deep else x


def takes_images(config: Config) -> bool:
    """A decoder that is to serve only text is described without its `vision_config`."""
    return config.get("vision_config") is not None
