"""Which task a checkpoint is for, and the models whose hidden states are pooled."""

from dataclasses import replace
from typing import NamedTuple

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.checkpoint.task import (
    CLASSIFIER,
    TOKEN_CLASSIFIER,
    count_labels,
    read_task,
    scores_with_tokens,
)
from stoker.checkpoint.weights import Weight
from stoker.config.engine import Runner
from stoker.models import architecture, describe_decoder, describe_encoder, is_encoder
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
from stoker.models.encoder_heads import ClassifierHead, HeadLayer, describe_head
from stoker.models.ops import Linear
from stoker.models.weights_mapper import HEAD
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task

_EMBEDDING_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")
_ACTIVATIONS = {  # by problem_type
    "single_label_classification": "Softmax",
    "multi_label_classification": "Sigmoid",
    "regression": "Identity",
}


class Classes(NamedTuple):
    labels: tuple[str, ...]
    activation: str | None  # from logits to probabilities; None: as for a reranker's score


def resolve_task(checkpoint: Checkpoint, runner: Runner = "auto") -> Task:
    return read_task(checkpoint, is_encoder(checkpoint.config), runner)


def describe_pooled_model(config: Config, task: Task) -> Encoder | Decoder:
    """A model whose output is its hidden states. Reads no weights."""
    name = architecture(config)
    if task == "embed" and name and not name.endswith(_EMBEDDING_ENDINGS):
        raise StokerError(
            f"the architecture {name} is not supported; a model with a head must be a language "
            "model, or classify sequences or tokens"
        )
    if "AutoModel" in config.section("auto_map").values:
        raise StokerError(f"{name or 'the model'} is defined by its own code, which is not run")
    read_scheme(config)  # refuses one that we lack
    return describe_encoder(config) or _without_head(config, task)


def describe_classifier(config: Config, model: Encoder | Decoder) -> ClassifierHead | None:
    """None for an embedder, and for a reranker that scores with rows of its LM head."""
    name, size = architecture(config), model.output_size
    per_token = name.endswith(TOKEN_CLASSIFIER)
    if not (per_token or name.endswith(CLASSIFIER)) or scores_with_tokens(config):
        return None
    num_labels = count_labels(config)
    if isinstance(model, Encoder):
        return describe_head(config, size, num_labels, per_token)
    has_bias = per_token and config.flag("token_classification_bias", True)
    bias = Weight("score.bias", (num_labels,)) if has_bias else None
    score = HeadLayer(Linear(Weight("score.weight", (num_labels, size)), bias))
    return ClassifierHead("all" if per_token else "lasttoken", (score,))


def read_classes(config: Config, task: Task) -> Classes:
    count, named = 1 if task == "rerank" else count_labels(config), config.section("id2label")
    if task != "rerank" and named.values and named.values.keys() != set(map(str, range(count))):
        raise StokerError(f"config.json: the keys of id2label must be 0 to {count - 1}")
    labels = tuple(str(named.get(str(at), f"LABEL_{at}")) for at in range(count))
    problem = config.get("problem_type")
    if problem is not None and str(problem) not in _ACTIVATIONS:
        raise StokerError(f"config.json: problem_type must be one of {', '.join(_ACTIVATIONS)}")
    activation = _ACTIVATIONS.get(problem, "Softmax")
    return Classes(labels, None if count == 1 and activation == "Softmax" else activation)


def _without_head(config: Config, task: Task) -> Decoder:
    text = config.language_model()
    # Gemma 4's "vision" leaves text causal.
    if not text.flag("is_causal", True) or text.get("use_bidirectional_attention") in (True, "all"):
        raise StokerError("decoders with bidirectional attention are not supported")
    decoder = describe_decoder(config)
    if decoder.state_specs and task in ("embed", "token_classify"):
        raise StokerError("embedders and token classifiers with recurrent layers are not supported")
    weights = [each for each in decoder.weights if each.name != HEAD]
    return replace(decoder, head=None, weights=weights)
