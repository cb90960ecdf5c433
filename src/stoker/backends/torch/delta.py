"""What the ways of running the gated delta rule share."""

from typing import NamedTuple, Protocol

from torch import Tensor

from stoker.backends.torch.launches import Planner, RunLaunch

LEAST_LOG_DECAY = -30.0  # anything less is lost in rounding, and slow once it is subnormal


class LayerState(NamedTuple):
    """The last state and the last row of a buffer are for padding to write to."""

    matrices: Tensor  # [states + 1, value heads, key size, value size], in float32
    histories: Tensor  # [states + 1, taps - 1, channels]: the convolution's inputs, in float32
    inputs: Tensor  # [most tokens + 1, channels], shared by the layers
    decays: Tensor  # [most tokens + 1, value heads], likewise
    strengths: Tensor  # the same shape
    outputs: Tensor  # [most tokens + 1, value heads * value size]
    convolution: Tensor  # [taps, channels]; it and the next two are in float32
    decay_rate: Tensor
    decay_bias: Tensor


class DeltaRuleKernel(Planner, Protocol):
    def bind(self, layer: LayerState) -> RunLaunch:
        """Runs a launch: from the layer's buffers into its `outputs`, advancing its states."""
