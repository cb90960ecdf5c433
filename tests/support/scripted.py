"""Makes any model want to say a given text: whatever follows "say:" in the request's cache salt.

A grammar still has the last word. Run as a program, this is the `stoker` command.
"""

import sys

import numpy as np

from stoker.core.logits import Edit
from stoker.engine import engine
from stoker.workers.llm.admission import Admission

SCRIPTED_STOKER = [sys.executable, __file__]
END_OF_TURN = 2  # in the tiny tokenizer


def install(set_attribute=setattr):
    prepare_edit, set_up = engine.prepare_edit, Admission.__post_init__
    spellings = []

    def remember_tokenizer(self):
        set_up(self)
        spellings[:] = map(self.encoder.tokenizer.spell, range(self.encoder.vocab_size))

    def scripted_edit(sequence, row, drafted, allowed=None):
        if not (salt := sequence.cache_salt or "").startswith("say:"):
            return prepare_edit(sequence, row, drafted, allowed)
        said = sequence.token_ids[sequence.num_prompt_tokens :] + drafted
        rest = salt[4:].encode()[sum(len(spellings[token]) for token in said) :]
        fitting = [token for token, text in enumerate(spellings) if text and rest.startswith(text)]
        amounts = [1000 * len(spellings[token]) for token in fitting] or [1000]
        bias = np.int32(fitting or [END_OF_TURN]), np.float32(amounts)
        return Edit(row, bias, allowed=allowed)

    set_attribute(Admission, "__post_init__", remember_tokenizer)
    set_attribute(engine, "prepare_edit", scripted_edit)


if __name__ == "__main__":
    from stoker.cli.main import main

    install()
    main()
