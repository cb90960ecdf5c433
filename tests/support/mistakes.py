"""Mistakes that a port of a model can make. A limit on error is worth having if they exceed it."""

from stoker.models.decoder import Layer
from stoker.models.rope import Rope


def missing_norm(monkeypatch):
    def mix(self, ops, x, kept):
        return [self.mixer(ops, x, kept)]

    monkeypatch.setattr(Layer, "mix", mix)


def wrong_rope_base(monkeypatch):
    """Frequencies are powers of the base, so this turns 10,000 into 1,000,000."""
    frequencies = Rope.frequencies
    monkeypatch.setattr(Rope, "frequencies", lambda *arguments: frequencies(*arguments) ** 1.5)


MISTAKES = [missing_norm, wrong_rope_base]
