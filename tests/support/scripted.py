"""Makes any model want to say a given text: whatever follows "say:" in the request's cache salt.

For clients that send no salt, the variable CUES is a JSON object of cues and texts: the model says
the text of the last cue that its prompt holds.

A grammar still has the last word. Run as a program, this is the `stoker` command.
"""

import json
import os
import sys

import numpy as np

from stoker.backends.logits import LogitsProcessors
from stoker.engine import sampler
from stoker.runtime.generation.input_processor import InputProcessor

SCRIPTED_STOKER = [sys.executable, __file__]


def install(set_attribute=setattr):
    logits_processors, set_up = sampler.logits_processors, InputProcessor.__init__
    token_bytes, end_ids = [], []
    cues = json.loads(os.environ.get("CUES", "{}"))

    def remember_tokenizer(self, *arguments, **options):
        set_up(self, *arguments, **options)
        token_bytes[:] = map(self.renderer.tokenizer.token_bytes, range(self.renderer.vocab_size))
        end_ids[:] = [min(self.defaults.eos_token_ids)]

    def script_of(sequence):
        if (salt := sequence.cache_salt or "").startswith("say:"):
            return salt[4:]
        prompt = b"".join(token_bytes[t] for t in sequence.token_ids[: sequence.num_prompt_tokens])
        return next((cues[cue] for cue in reversed(cues) if cue.encode() in prompt), None)

    def scripted_processors(sequence, row, drafted, allowed=None):
        if (script := script_of(sequence)) is None:
            return logits_processors(sequence, row, drafted, allowed)
        said = sequence.token_ids[sequence.num_prompt_tokens :] + drafted
        rest = script.encode()[sum(len(token_bytes[token]) for token in said) :]
        fitting = [
            token for token, text in enumerate(token_bytes) if text and rest.startswith(text)
        ]
        amounts = [1000 * len(token_bytes[token]) for token in fitting] or [1000]
        bias = np.int32(fitting or end_ids), np.float32(amounts)
        return LogitsProcessors(row, bias, allowed=allowed)

    set_attribute(InputProcessor, "__init__", remember_tokenizer)
    set_attribute(sampler, "logits_processors", scripted_processors)


if __name__ == "__main__":
    from stoker.cli.main import main

    install()
    main()
