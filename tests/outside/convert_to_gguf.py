"""Runs llama.cpp's converter many times in one process, since its imports take seconds.

Its first argument is llama.cpp's folder. Each line of input is a JSON list of the converter's
arguments, and is answered with a line of JSON: null, or the failure.
"""

import json
import logging
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path


def with_published_layer_types(load):
    """transformers renames Qwen4's as it loads them, which the converter does not expect."""

    def load_renamed(*arguments, **options):
        text = json.dumps(config := load(*arguments, **options))
        if "indexed_attention" not in text:
            return config
        return json.loads(text.replace("indexed_attention", "full_attention"))

    return load_renamed


def main():
    source = Path(sys.argv[1])
    sys.path[:0] = map(str, (source, source / "gguf-py", source / "packages"))
    import convert_hf_to_gguf
    from conversion.base import ModelBase, ModelType, TextModel

    # It knows a tokenizer by the hash of a sample, and so only the published ones.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    ModelBase.load_hparams = staticmethod(with_published_layer_types(ModelBase.load_hparams))
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        sys.argv[1:], failure = json.loads(line), None
        try:
            with redirect_stdout(sys.stderr):
                convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            failure = traceback.format_exc()
        for each in ModelBase._model_classes[ModelType.TEXT].values():
            each.no_mtp = each.mtp_only = False  # flags set these on the class
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    main()
