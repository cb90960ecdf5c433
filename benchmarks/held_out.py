"""Prose, code and chat that calibration does not see: 12 texts of 384 tokens.

The files in `texts/` were written by a model. The rest are at hand in any checkout.
"""

import argparse
import inspect
import json
import json.decoder
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

NUM_TOKENS = 384
_HERE = Path(__file__).parent


def held_out_prompts(tokenizer):
    """Token ids by kind of text, from a tokenizer of transformers."""
    licence = (_HERE.parent / "LICENSE").read_text()[600:]
    prose = [" ".join(text.split()) for text in (licence, topics["objects"])]
    prose += (_HERE / "texts/prose.txt").read_text().split("---\n")
    code = [inspect.getsource(each) for each in (argparse.HelpFormatter, json.decoder)]
    code += [inspect.getsource(textwrap.TextWrapper._wrap_chunks), (_HERE / "limits.c").read_text()]
    chats = [
        tokenizer.apply_chat_template(
            [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)],
            tokenize=False,
        )
        for turns in json.loads((_HERE / "texts/chats.json").read_text())
    ]

    def encoded(texts, **options):
        prompts = [tokenizer(text, **options).input_ids[:NUM_TOKENS] for text in texts]
        assert {len(ids) for ids in prompts} == {NUM_TOKENS}, [len(ids) for ids in prompts]
        return prompts

    return {
        "prose": encoded(prose),
        "code": encoded(code),
        "chat": encoded(chats, add_special_tokens=False),
    }
