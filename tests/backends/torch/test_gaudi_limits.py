"""What a step asks of Gaudi, against what Gaudi has. Anything else would run on the CPU there.

The limits are those of Intel's PyTorch bridge 1.19: its table of operators, and the dtypes that it
registers them with.
"""

import os
from contextlib import ExitStack

import pytest
import torch
from support.embedders import save_pooled_model
from support.families import FAMILIES
from support.static_shapes import tensors_in
from support.tiny import random_tokens, save_tiny_checkpoint
from support.vision import random_picture, save_vision_checkpoint, user_message
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from stoker import LLM, SamplingParams
from stoker.backends.torch.backend import TorchBackend
from stoker.backends.torch.chunked_delta import unit_lower_inverse

FLOATS = {torch.float32, torch.bfloat16}
INTEGERS = {torch.int32, torch.int64}  # the second only because it is held as the first
BOOL, INT8 = {torch.bool}, {torch.int8}
ANY = FLOATS | INTEGERS | BOOL | INT8
# By the dtype of the values that it works on. Indices are integers, and conditions are booleans.
_OPERATORS = {
    """_softmax _safe_softmax abs addcmul addmm amax baddbmm bmm constant_pad_nd cos div exp gelu
    isfinite log1p logsumexp max mean mm native_layer_norm nan_to_num neg pow relu rsqrt
    scatter_reduce sigmoid sign silu sin softplus sqrt tanh topk tril""": FLOATS,
    """add arange cumsum floor_divide ge gt index index_add index_copy index_put le lt masked_fill
    ne remainder stack sub where""": FLOATS | INTEGERS,
    "mul": FLOATS | INTEGERS | INT8,
    "__rshift__ bitwise_and bitwise_not bitwise_or": INTEGERS | BOOL,
    """_to_copy _unsafe_view cat clamp clone copy detach eq fill full_like gather index_select
    new_full new_zeros ones_like scalar_tensor scatter sum zeros_like""": ANY,
}
OPERATORS = {name: dtypes for names, dtypes in _OPERATORS.items() for name in names.split()}
MAX_RANK = 5
SMALL = {"device": "hpu", "max_model_len": 128, "max_num_seqs": 1, "threads": 1}


class Fallbacks(TorchDispatchMode):
    """Collects the operations that Gaudi lacks, as its bridge would be handed them."""

    def __init__(self):
        super().__init__()
        self.found, self.count = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        name = name if name.startswith("__") else name.removesuffix("_")
        is_composite = func.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        if is_composite and name not in OPERATORS:
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        self.count += 1
        tensors = list(tensors_in([*args, result]))
        dtype = tensors[-1 if name == "where" else 0].dtype
        if not func.is_view and dtype not in OPERATORS.get(name, ()):
            self.found.add(f"{name} on {dtype}")
        for each in tensors:
            if each.ndim > MAX_RANK:
                self.found.add(f"{name} on {each.ndim} dimensions")
            if each.dtype == torch.int64 and not torch.equal(each, each.int().long()):
                self.found.add(f"{name} on more than 32 bits")
        return result


@pytest.fixture
def fallbacks(gaudi, monkeypatch):
    """Of the warm-up and all that follows it. Loading works on the CPU by design."""
    log, warm_up = Fallbacks(), TorchBackend.warm_up

    def logged_warm_up(backend):
        stack.enter_context(log)
        warm_up(backend)

    monkeypatch.setattr(TorchBackend, "warm_up", logged_warm_up)
    # The bridge has only the unfused form of PyTorch's attention.
    with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
        yield log
    assert log.count > 20


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt-oss", {"weights": "int8"}),
        ("qwen4-moe", {}),
        ("granite4-mamba", {"enable_lora": True}),
        ("deepseek-v3", {}),
        ("ministral3", {}),
    ],
)
def test_no_operation_of_a_decoder_falls_back(tmp_path, fallbacks, family, options):
    llm = LLM(save_tiny_checkpoint(tmp_path / "model", **FAMILIES[family]), **SMALL, **options)
    params = SamplingParams(max_tokens=2, top_p=0.9, logprobs=1, repetition_penalty=1.2, seed=1)
    llm.generate([random_tokens(40)], params, use_tqdm=False)
    assert fallbacks.found == set()


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_nor_of_a_model_that_reads_images(tmp_path, fallbacks, family):
    llm = LLM(save_vision_checkpoint(tmp_path, family), **SMALL)
    chat = [user_message("Look:", random_picture(40, 20, 1))]
    llm.chat(chat, SamplingParams(max_tokens=1), use_tqdm=False)
    assert fallbacks.found == set()


@pytest.mark.parametrize("family", ["modernbert", "mpnet"])
def test_nor_of_an_encoder(tmp_path, fallbacks, family):
    ids = dict.fromkeys(("pad_token_id", "cls_token_id", "sep_token_id"), 1)
    folder = save_pooled_model(tmp_path / "model", family, **ids)
    LLM(folder, device="hpu", threads=1, static_shapes=False).embed("Hello", use_tqdm=False)
    assert fallbacks.found == set()


def test_what_stands_in_for_the_missing_operations_gives_the_same_tokens(
    gaudi, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("PT_ENABLE_INT64_SUPPORT", "")
    monkeypatch.delenv("PT_ENABLE_INT64_SUPPORT")
    folder = save_tiny_checkpoint(tmp_path / "model", **FAMILIES["qwen3.5"])
    prompts = [random_tokens(100), [7] * 90]
    params = SamplingParams(max_tokens=8, top_k=30, seed=3, frequency_penalty=1, ignore_eos=True)
    found, expected = (
        [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)]
        for llm in (LLM(folder, **SMALL, dtype="f32"), LLM(folder, backend="torch", device="cpu"))
    )
    assert found == expected
    assert os.environ["PT_ENABLE_INT64_SUPPORT"] == "0"
    assert "use bfloat16" not in caplog.text
    LLM(folder, **SMALL, dtype="f16", skip_warmup=True)
    assert "leaves some float16 operations to the CPU; use bfloat16" in caplog.text


@pytest.mark.parametrize("size", [2, 3, 37, 64])
def test_the_inverse_is_exact_where_every_token_repeats(size):
    inverse = torch.eye(size) - torch.eye(size).roll(1, 0).tril()
    assert torch.equal(unit_lower_inverse(torch.ones(1, size, size))[0], inverse)
