"""What both hosts write in place of a model's output."""

import json
import os
import time
import zlib
from pathlib import Path

WINDOW = 4
# Low enough that sampling never picks another token at the usual temperatures.
OTHERS_LOGPROB = -100.0


class Writer:
    """The next token depends on the last WINDOW tokens alone.

    Any replica therefore continues a text in the same way, whether or not it began it.
    """

    def __init__(self, model_folder):
        tokenizer = json.loads((Path(model_folder) / "tokenizer.json").read_text())
        # "Ġ" is a space in byte-level BPE.
        words = {id_: text.removeprefix("Ġ") for text, id_ in tokenizer["model"]["vocab"].items()}
        self.tokens = sorted(id_ for id_, w in words.items() if w.isascii() and w.isalpha())
        self._step_seconds = float(os.environ.get("STAND_IN_STEP_SECONDS", 0))

    def next_token(self, context):
        return self.tokens[zlib.crc32(repr(context[-WINDOW:]).encode()) % len(self.tokens)]

    def spend_step(self):
        time.sleep(self._step_seconds)
