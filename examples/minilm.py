"""Serves all-MiniLM-L6-v2 from its ONNX file, embeds sentences, and checks against ONNX Runtime.

pip install onnxruntime
python examples/minilm.py
"""

import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]
# Names, types and shapes are read from the model.
CONFIG = "max_batch_size: 8\ndynamic_batching {}\n"


def make_repository(folder):
    """Returns the ONNX file."""
    (folder / "minilm/1").mkdir(parents=True)
    (folder / "minilm/config.pbtxt").write_text(CONFIG)
    return shutil.copy(hf_hub_download(MODEL, "onnx/model.onnx"), folder / "minilm/1/model.onnx")


def tokenize(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


@contextmanager
def serving(repository):
    """Gives the gRPC address. Port 0 takes a free port, which the log names."""
    command = [sys.executable, "-m", "stoker", "serve", "--model-repository", repository]
    command += ["--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while "Serving " not in log:
                log += (line := server.stderr.readline())
                if not line:
                    sys.exit(log)
            yield re.search(r"gRPC at (\S+)", log)[1]
        finally:
            server.terminate()


def infer(address, arrays):
    inputs = [
        triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    with triton.InferenceServerClient(address) as client:
        return client.infer("minilm", inputs).as_numpy("last_hidden_state")


def main():
    tokens = tokenize(SENTENCES)
    with tempfile.TemporaryDirectory() as folder:
        onnx_file = make_repository(Path(folder))
        with serving(folder) as address:
            states = infer(address, tokens)
        (expected,) = onnxruntime.InferenceSession(onnx_file).run(None, tokens)

    embeddings = (states * tokens["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    print(f"Largest difference from ONNX Runtime: {np.abs(states - expected).max():.1e}")
    np.testing.assert_allclose(states, expected, atol=1e-4)


if __name__ == "__main__":
    main()
