"""BERT, and XLM-RoBERTa, which the converter makes a BERT by dropping its unused positions."""

from stoker.checkpoint.gguf.layouts import as_matrix
from stoker.checkpoint.gguf.translation import Translation

_LABELS = "classifier.output_labels"
_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}


def bert(model: Translation) -> None:
    size = model.size("embedding_length")
    model.split("attn_qkv", {"attn_q": size, "attn_k": size, "attn_v": size})
    model.change("token_types", as_matrix)
    model.config |= {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": model.shape("token_embd")[0],
        "max_position_embeddings": model.shape("position_embd")[0],
        "type_vocab_size": model.shape("token_types")[0],
        "hidden_size": size,
        "intermediate_size": model.uniform("feed_forward_length"),
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.uniform("attention.head_count"),
        "layer_norm_eps": model.settings.number("attention.layer_norm_epsilon"),
    }
    model.names, model.layer_prefix = dict(_NAMES), "encoder.layer"
    if head := model.stored.get("cls.output.weight"):
        if not model.has("cls"):
            raise model.error(
                "llama.cpp's converter left out this BERT reranker's pooler, so its scores would "
                "be wrong; serve the checkpoint that it was converted from"
            )
        model.stored["cls.output.weight"] = head = as_matrix(head)
        model.config |= {
            "architectures": ["BertForSequenceClassification"],
            "num_labels": head.shape[0],
        }
        if model.settings.get(_LABELS) is not None:
            labels = model.settings.array(_LABELS, str, head.shape[0])
            model.config["id2label"] = {str(at): label for at, label in enumerate(labels)}
