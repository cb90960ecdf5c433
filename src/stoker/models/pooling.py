"""Which task a checkpoint is for, and the models whose hidden states are pooled."""

from dataclasses import replace

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.checkpoint.sentence_files import has_logit_score, has_sentence_modules
from stoker.checkpoint.weights import Weight
from stoker.config.engine import Runner
from stoker.models import architecture, describe_decoder, describe_encoder, is_encoder
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
from stoker.models.weights_mapper import HEAD
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task

_EMBEDDING_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")
_CLASSIFIER = "ForSequenceClassification"


def resolve_task(checkpoint: Checkpoint, runner: Runner = "auto") -> Task:
    config = checkpoint.config
    name = architecture(config)
    if runner == "generate":
        return "generate"
    if is_encoder(config):
        return "rerank" if name.endswith(_CLASSIFIER) else "embed"
    if name.endswith(_CLASSIFIER) or _scores_with_tokens(config) or has_logit_score(checkpoint):
        return "rerank"
    is_bare = name.endswith("Model") and not name.endswith("LMHeadModel")
    is_embedder = runner == "pooling" or is_bare or has_sentence_modules(checkpoint)
    return "embed" if is_embedder else "generate"


def describe_pooled_model(config: Config, task: Task) -> Encoder | Decoder:
    """A model whose output is its hidden states. Reads no weights."""
    name = architecture(config)
    if task == "embed" and name and not name.endswith(_EMBEDDING_ENDINGS):
        raise StokerError(
            f"the architecture {name} is not supported; a reranker must be a sequence classifier "
            "or a language model"
        )
    if "AutoModel" in config.section("auto_map").values:
        raise StokerError(f"{name or 'the model'} is defined by its own code, which is not run")
    read_scheme(config)  # refuses one that we lack
    model = describe_encoder(config) or _without_head(config, task)
    if not name.endswith(_CLASSIFIER) or _scores_with_tokens(config):
        return model
    num_labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    if num_labels != 1:
        raise StokerError(f"{name} has {num_labels} labels, but a reranker must have one")
    if isinstance(model, Encoder):
        return model
    return replace(model, weights=[*model.weights, score_matrix(model)])


def score_matrix(decoder: Decoder) -> Weight:
    """What a decoder that classifies sequences has in place of an LM head."""
    return Weight("score.weight", (1, decoder.output_size))


def _scores_with_tokens(config: Config) -> bool:
    return config.language_model().get("classifier_from_token") is not None


def _without_head(config: Config, task: Task) -> Decoder:
    text = config.language_model()
    # Gemma 4's "vision" leaves text causal.
    if not text.flag("is_causal", True) or text.get("use_bidirectional_attention") in (True, "all"):
        raise StokerError("decoders with bidirectional attention are not supported")
    decoder = describe_decoder(config)
    if decoder.state_specs and task == "embed":
        raise StokerError("embedders with recurrent layers are not supported")
    weights = [each for each in decoder.weights if each.name != HEAD]
    return replace(decoder, head=None, weights=weights)
