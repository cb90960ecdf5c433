"""From a token classifier's probabilities to labelled tokens and entities.

The strategies are those of transformers' token-classification pipeline.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from stoker.protocol.arrays import Floats
from stoker.protocol.pooling import Entity, LabelledToken, PoolingRequest, TokenLabels
from stoker.runtime.pooling.spans import Span


def label_tokens(
    probs: Floats,
    labels: Sequence[str],
    spans: Sequence[Span | None] | None,
    text: str,
    request: PoolingRequest,
) -> TokenLabels:
    """`probs` is [tokens, labels]. Token ids have no `spans`, and so no entities."""
    best, scores = probs.argmax(1).tolist(), probs.max(1).tolist()
    tokens = [
        LabelledToken(labels[label], score, *(span[:2] if span else (None, None)))
        for label, score, span in zip(best, scores, spans or [None] * len(best), strict=True)
    ]
    if spans is None:
        return TokenLabels(tokens, None)
    placed = {at: span for at, span in enumerate(spans) if span}
    strategy, ignored = request.aggregation_strategy, set(request.ignore_labels)
    if strategy == "none":
        entities = [
            Entity(entity=label, score=scores[at], index=at, word=text[a:b], start=a, end=b)
            for at, (a, b, _) in placed.items()
            if (label := tokens[at].label) not in ignored
        ]
        return TokenLabels(tokens, entities)
    words = [[at] for at in placed] if strategy == "simple" else _words(placed)
    rows = (_word_probs(probs[word], strategy) for word in words)
    parts = [
        (labels[int(row.argmax())], float(row.max()), placed[word[0]].start, placed[word[-1]].end)
        for word, row in zip(words, rows, strict=True)
    ]
    return TokenLabels(tokens, [e for e in _grouped(parts, text) if e.entity_group not in ignored])


def _words(spans: dict[int, Span]) -> list[list[int]]:
    """The indices of each word's tokens."""
    words: list[list[int]] = []
    for at, span in spans.items():
        if words and span.is_subword:
            words[-1].append(at)
        else:
            words.append([at])
    return words


def _word_probs(rows: Floats, strategy: str) -> Floats:
    best = int(rows.max(1).argmax()) if strategy == "max" else 0
    chosen: Floats = rows.mean(0) if strategy == "average" else rows[best]
    return chosen


_Part = tuple[str, float, int, int]  # a word's label, score, start and end


def _grouped(parts: list[_Part], text: str) -> Iterator[Entity]:
    """Joins neighbours of one type, unless a label begins with B-."""
    groups: list[list[_Part]] = []
    for part in parts:
        if groups and not part[0].startswith("B-") and _type(part[0]) == _type(groups[-1][-1][0]):
            groups[-1].append(part)
        else:
            groups.append([part])
    for group in groups:
        names, scores, starts, ends = zip(*group, strict=True)
        yield Entity(
            entity_group=names[0].split("-", 1)[-1],
            score=fmean(scores),
            word=text[starts[0] : ends[-1]],
            start=starts[0],
            end=ends[-1],
        )


def _type(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label
