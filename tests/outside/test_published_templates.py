"""Every published chat template that the `trl` package holds, against awkward conversations."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from support.conversations import AWKWARD, any_conversation, lost, user

from stoker.protocol.request import ChatPrompt
from stoker.text.adaptation.reasoning_effort import EFFORTS
from stoker.text.chat_template import ChatTemplate

pytestmark = pytest.mark.outside

# The others there are trl's own edits, for training.
PATHS = sorted(
    path
    for path in Path(os.environ.get("TRL_PATH", "absent"), "trl/chat_templates").glob("*.jinja")
    if "training" not in path.stem
)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_nothing_is_refused_or_lost(path):
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    template = ChatTemplate({"default": path.read_text()}, special_tokens)
    losses = {name: lost(chat, template.render(chat)) for name, chat in AWKWARD.items()}
    assert not {name: pieces for name, pieces in losses.items() if pieces}

    for effort in EFFORTS:
        options = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        chat = ChatPrompt([user(1)], template_kwargs=options)
        assert not lost(chat, template.render(chat))

    @given(any_conversation())
    @settings(max_examples=40)
    def keeps_any_conversation(chat):
        assert not lost(chat, template.render(chat))

    keeps_any_conversation()
