"""Which task a checkpoint's files say that it is for."""

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.sentence_files import has_logit_score, has_sentence_modules
from stoker.config.engine import Runner
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task

CLASSIFIER, TOKEN_CLASSIFIER = "ForSequenceClassification", "ForTokenClassification"
_MAX_LABELS = 2**20


def read_task(checkpoint: Checkpoint, is_encoder: bool, runner: Runner = "auto") -> Task:
    config = checkpoint.config
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    if runner == "generate":
        return "generate"
    if name.endswith(TOKEN_CLASSIFIER):
        return "token_classify"
    if name.endswith(CLASSIFIER) and not scores_with_tokens(config):
        return "rerank" if count_labels(config) == 1 else "classify"
    if is_encoder:
        return "embed"
    if scores_with_tokens(config) or has_logit_score(checkpoint):
        return "rerank"
    is_bare = name.endswith("Model") and not name.endswith("LMHeadModel")
    is_embedder = runner == "pooling" or is_bare or has_sentence_modules(checkpoint)
    return "embed" if is_embedder else "generate"


def count_labels(config: Config) -> int:
    count = len(config.section("id2label").values) or config.count("num_labels", 2)
    if count > _MAX_LABELS:
        raise StokerError(f"config.json: more than {_MAX_LABELS} labels are not supported")
    return count


def scores_with_tokens(config: Config) -> bool:
    return config.language_model().get("classifier_from_token") is not None
