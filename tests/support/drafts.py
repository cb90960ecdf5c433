"""Drafting in tests, which must not depend on the clock."""

from stoker.engine.speculation.draft_model import DraftModelProposer
from stoker.engine.speculation.proposer import StepCosts


def always_draft(monkeypatch):
    monkeypatch.setattr(StepCosts, "min_chance", lambda *_: 0)
    monkeypatch.setattr(DraftModelProposer, "_record_time", lambda *_: None)


def without_lookup(monkeypatch):
    monkeypatch.setattr("stoker.engine.speculation.ngram.NgramMatcher.draft", lambda *_: [])


def counters(llm):
    return llm._engine.engine.scheduler.counters


def outputs(llm, prompts, params):
    return [result.outputs for result in llm.generate(prompts, params, use_tqdm=False)]
