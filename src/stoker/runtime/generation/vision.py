"""Whether a language model takes images, and its tower. One that cannot be used leaves it text."""

import logging
from dataclasses import replace

from stoker.backends.base import Backend
from stoker.backends.towers import LoadedTower, TowerBackend
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import BUILT_IN_BACKENDS, EngineConfig
from stoker.models import describe_decoder
from stoker.models.decoder import Decoder
from stoker.models.image_inputs import takes_images
from stoker.models.loader import check_weights
from stoker.models.vision import describe_tower
from stoker.models.vision.tower import Tower
from stoker.protocol.errors import StokerError
from stoker.text.renderer import Renderer

logger = logging.getLogger(__name__)


def plan_tower(config: EngineConfig, checkpoint: Checkpoint) -> Tower | str | None:
    """A text says why a vision model takes no images. None is for any other model."""
    if not takes_images(checkpoint.config):
        if config.mm_processor_kwargs and config.max_images:
            raise StokerError("--mm-processor-kwargs is for a model that takes images")
        return None
    if not config.max_images:
        return "the server was started with images turned off"
    if checkpoint.is_exported:
        return "an OpenVINO export is served without its vision tower"
    if config.backend not in BUILT_IN_BACKENDS:
        return f"the back end {config.backend} runs no vision tower"
    try:
        tower = describe_tower(checkpoint, config.mm_processor_kwargs or {})
        _check_windows(describe_decoder(checkpoint.config, takes_images=True), tower)
        if checkpoint.commit is None:
            check_weights(tower, checkpoint)
    except StokerError as error:
        if config.mm_processor_kwargs or config.mmproj:
            raise
        return _text_only(error)
    return tower


def _check_windows(model: Decoder, tower: Tower) -> None:
    size = tower.processor.max_tile_tokens
    for spec in model.cache_specs:
        if spec.looks_ahead and spec.window and spec.window < size:
            raise StokerError(
                f"images of {size} tokens, more than the sliding window's {spec.window}, are not "
                "supported"
            )


def with_room_for_a_tile(config: EngineConfig, tower: Tower) -> EngineConfig:
    """For a model that must read each image in one step."""
    if (size := tower.processor.max_tile_tokens) <= config.max_num_batched_tokens:
        return config
    logger.info("Steps may have %d tokens, since this model reads each image at once", size)
    return replace(config, max_num_batched_tokens=size)


def load_tower(
    tower: Tower, checkpoint: Checkpoint, backend: Backend, renderer: Renderer
) -> LoadedTower | None:
    """A hub model's tensors are first seen here. If it fails, the renderer refuses images."""
    assert isinstance(backend, TowerBackend)
    logger.info("Loading the vision tower, which --language-model-only leaves out")
    try:
        return LoadedTower(tower, checkpoint, backend)
    except StokerError as error:
        renderer.images = _text_only(error)
        return None


def _text_only(error: StokerError) -> str:
    logger.warning("Serving only text, since the vision tower cannot be used: %s", error)
    return "its vision tower cannot be used, for a reason that is in the server's log"
