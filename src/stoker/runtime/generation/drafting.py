"""Plans and loads what drafts for a language model: n-gram lookup, a draft model or an MTP head."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stoker.backends.base import Backend, HiddenStateBackend
from stoker.backends.choice import choose_backend, load_backend
from stoker.backends.sizing import CacheSize, allocate_and_warm_up, longest_window
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig, WeightFormat
from stoker.config.speculative import SpeculativeConfig
from stoker.engine.limits import SchedulerLimits
from stoker.engine.speculation.draft_model import DraftModelProposer
from stoker.engine.speculation.draft_runner import DraftRunner, MtpRunner
from stoker.engine.speculation.ngram import NgramProposer
from stoker.engine.speculation.proposer import Proposer
from stoker.models import describe_model
from stoker.models.decoder import Decoder
from stoker.models.loader import check_weights, with_stored_head
from stoker.models.ops import Model
from stoker.protocol.errors import StokerError
from stoker.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_MAX_OTHER_TOKENS = 0.01  # of a vocabulary; fine-tunes rename a few special tokens
_BLOCKS_FOR_A_STATE = 64
# A draft is then wrong a little more often, but so much quicker that it pays.
_NATIVE_WEIGHTS: WeightFormat = "int4"


@dataclass(frozen=True)
class DraftPlan:
    """A draft model, or the MTP head in the served model's own checkpoint."""

    config: EngineConfig
    checkpoint: Checkpoint
    model: Model
    is_head: bool = False

    def fetch_weights(self) -> None:
        with errors_naming_draft(self.config.model):
            self.checkpoint.fetch_weights()
            check_weights(self.model, self.checkpoint)


@dataclass(frozen=True)
class Draft:
    """With its weights loaded."""

    plan: DraftPlan
    backend: Backend
    max_len: int
    cache: CacheSize | None = None  # once it is sized


def plan_draft(
    settings: SpeculativeConfig,
    config: EngineConfig,
    checkpoint: Checkpoint,
    model: Model,
    tokenizer: Tokenizer,
) -> DraftPlan | None:
    """`config` names the served model's back end. None if only n-gram lookup is to draft."""
    config = replace(config, enable_lora=False)  # drafts are checked with the request's adapter
    if settings.method == "draft_model":
        with errors_naming_draft(settings.model):
            _check_backend(config, model)
            return _plan_model(settings, config, tokenizer)
    if settings.method == "mtp":
        try:
            return _plan_head(config, checkpoint, model)
        except StokerError as error:  # model cards ask for it, and it cannot change an answer
            logger.warning("Not using the MTP head: %s", error)
    return None


@contextmanager
def errors_naming_draft(name: str | None) -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise StokerError(f"cannot draft with {name}: {error}") from None


def _check_backend(config: EngineConfig, model: Model) -> None:
    if config.backend not in ("native", "torch"):
        raise StokerError(f"the {config.backend} back end does not check drafts")
    if model.state_specs and config.backend != "native":
        raise StokerError("only the native back end checks drafts for a hybrid model")


def _plan_head(config: EngineConfig, checkpoint: Checkpoint, model: Model) -> DraftPlan:
    if not isinstance(model, Decoder) or model.describe_mtp is None:
        raise StokerError("this family has none")
    if config.backend != "native":
        raise StokerError("it runs only on the native back end")
    checkpoint.fetch_weights()  # a fine-tune often leaves the head out, and config.json as it was
    served = with_stored_head(model, checkpoint)
    assert isinstance(served, Decoder)
    check_weights(head := model.describe_mtp(served), checkpoint)
    return DraftPlan(config, checkpoint, head, is_head=True)


def _plan_model(
    settings: SpeculativeConfig, config: EngineConfig, tokenizer: Tokenizer
) -> DraftPlan:
    assert settings.model is not None
    checkpoint = locate(settings.model, settings.revision, config.cache_dir, mmproj=False)
    model = describe_model(checkpoint.config)
    own = Tokenizer.read(checkpoint.tokenizer_folder)
    if own.digest != tokenizer.digest and tokenizer.share_unlike(own) > _MAX_OTHER_TOKENS:
        raise StokerError("its tokenizer is not the served model's")
    config = replace(config, model=settings.model, revision=settings.revision, max_model_len=None)
    if config.backend == "native":
        config = replace(config, weights=_NATIVE_WEIGHTS, calibration=True)
    choose_backend(config, checkpoint)  # refuses a format that this back end cannot read
    if checkpoint.commit is None:
        check_weights(model, checkpoint)
    return DraftPlan(config, checkpoint, model)


def load_draft(plan: DraftPlan, target: Backend, max_model_len: int, threads: int) -> Draft:
    if plan.is_head:
        assert isinstance(target, HiddenStateBackend)
        return Draft(plan, target.load_head(plan.model), max_model_len)
    logger.info("Loading the draft model %s", plan.config.model)
    max_len = min(max_model_len, plan.model.max_len)
    with errors_naming_draft(plan.config.model):
        backend = load_backend(plan.config, plan.checkpoint, plan.model, max_len, threads)
    return Draft(plan, backend, max_len)


def draft_share(target: Backend, draft: Draft | None) -> float:
    """Of their caches' memory, so that both hold about as many tokens."""
    own = _block_bytes(draft.backend) if draft else 0
    return own / (own + _block_bytes(target))


def _block_bytes(backend: Backend) -> float:
    full, window, state = backend.block_bytes
    return full + window + state / _BLOCKS_FOR_A_STATE


def make_proposer(
    settings: SpeculativeConfig,
    target: Backend,
    limits: SchedulerLimits,
    vocab_size: int,
    draft: Draft | None,
) -> Proposer | None:
    """`limits` and `vocab_size` are the served model's."""
    if not target.suits_speculation:
        return None
    lookup = NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
    if draft is None or draft.cache is None:
        return lookup
    config, backend, model = draft.plan.config, draft.backend, draft.plan.model
    allocate_and_warm_up(
        config, backend, draft.cache.num_blocks, config.kv_cache_tokens is not None
    )
    limits = replace(limits, num_blocks=draft.cache.num_blocks, window=longest_window(model))
    sizes = limits, model.vocab_size, draft.cache.max_model_len
    if draft.plan.is_head:
        assert isinstance(target, HiddenStateBackend) and isinstance(backend, HiddenStateBackend)
        runner: DraftRunner = MtpRunner(target, backend, *sizes)
    else:
        runner = DraftRunner(backend, *sizes)
    logger.info(
        "Drafting up to %d tokens with %s",
        settings.num_speculative_tokens,
        "the model's MTP head" if draft.plan.is_head else config.model,
    )
    return DraftModelProposer(runner, lookup, vocab_size)
