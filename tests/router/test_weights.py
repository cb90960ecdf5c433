"""Workers that share a name but not their weights."""

import shutil

from safetensors.numpy import load_file, save_file
from support.routing import Router, Worker

WARNING = "with different weights"


def test_equal_workers_get_no_warning(router):
    assert WARNING not in router.log


def test_a_fine_tune_or_another_precision_under_the_same_name(workers, tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "tuned") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.self_attn.q_proj.weight"] *= 1.01
    save_file(tensors, path, {"format": "pt"})
    with Worker(path.parent, wait=False) as tuned, Worker(tiny_llama, "--weights", "int4") as small:
        tuned.wait_for_log("Serving ")
        for other in (tuned, small):
            with Router([workers[0], other]) as router:
                (line,) = (line for line in router.log.splitlines() if WARNING in line)
                assert workers[0].url in line
                assert other.url in line
