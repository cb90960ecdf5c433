"""Quantised checkpoints, each with the float matrices that it stands for."""

import json
import shutil

import numpy as np
import safetensors.torch
import torch


def pack_rows(fields, bits):
    """Each row as one long integer, cut into int32 words."""
    size = -(-fields.shape[1] * bits // 32) * 4
    rows = [sum(field << bits * at for at, field in enumerate(row)) for row in fields.tolist()]
    return np.array([np.frombuffer(row.to_bytes(size, "little"), np.int32) for row in rows])


def _round_to_groups(weight, bits, groups):
    """Codes [out, in], and zero points and scales [out, groups]."""
    top = 2**bits - 1
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([each.min(1).clip(max=0) for each in members], 1)
    high = np.stack([each.max(1).clip(min=0) for each in members], 1)
    scales = ((high - low) / top).astype(np.float16)
    zeros = np.rint(-low / scales).clip(0, top).astype(int)
    codes = np.rint(weight / scales[:, groups] + zeros[:, groups]).clip(0, top).astype(int)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)


def _tensors(**arrays):
    return {name: torch.from_numpy(np.ascontiguousarray(each)) for name, each in arrays.items()}


def gptq(weight, bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    columns = weight.shape[1]
    groups = np.arange(columns) // (columns if group_size == -1 else group_size)
    if desc_act:
        np.random.default_rng(0).shuffle(groups)
    codes, zeros, scales, meant = _round_to_groups(weight.numpy(), bits, groups)
    qzeros = pack_rows(zeros.T, bits)
    if checkpoint_format == "gptq" and bits == 3:
        qzeros = pack_rows((zeros.T - 1) % 8, bits)
    elif checkpoint_format == "gptq":
        qzeros -= pack_rows(np.ones_like(zeros.T), bits)
    qweight, g_idx = pack_rows(codes, bits).T, groups.astype(np.int32)
    stored = _tensors(qweight=qweight, qzeros=qzeros, scales=scales.T, g_idx=g_idx)
    return stored, torch.from_numpy(meant).float()


def awq(weight, group_size=32):
    def pack(fields):
        eights = fields.T.reshape(fields.shape[1], -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack_rows(eights.reshape(fields.T.shape), 4)

    groups = np.arange(weight.shape[1]) // group_size
    codes, zeros, scales, meant = _round_to_groups(weight.numpy(), 4, groups)
    stored = _tensors(qweight=pack(codes), qzeros=pack(zeros), scales=scales.T)
    return stored, torch.from_numpy(meant).float()


def fp8(weight, weight_block_size=None):
    """By transformers, there and back. The weight may be a stack."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=weight_block_size)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"a.weight": [weight]}).values()
    back = Fp8Dequantize(quantizer).convert({"weight": [codes], "weight_scale_inv": [scales]})
    (meant,) = back.values()
    return {"weight": codes, "weight_scale_inv": scales}, meant


def compressed(weight, layout, **weights):
    """By the compressed-tensors package, there and back."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**weights)
    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    low, high = (
        sign
        * torch.nn.functional.max_pool2d(sign * weight[None], (height, width), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, args, state.get("weight_global_scale")
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()


def compressed_config(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def save(folder, tensors, **config):
    """Adds to the folder's config.json, if it has one."""
    folder.mkdir(exist_ok=True)
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | config))
    return folder


def load(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def save_twins(source, folder, quantize, settings):
    """A copy of `source` with its layers' large matrices quantised, and its equal in floats."""
    stored, floats = {}, load(source)
    for name, weight in floats.items():
        if ".layers." in name and weight.ndim >= 2 and min(weight.shape[-2:]) >= 32:
            parts, floats[name] = quantize(weight.float())
            for part, values in parts.items():
                is_module = name.endswith(".weight")  # a stack may be a bare parameter
                stored[name[:-6] + part if is_module else name + part[6:]] = values
        else:
            stored[name] = weight
    return (
        save(shutil.copytree(source, folder / "quantized"), stored, quantization_config=settings),
        save(shutil.copytree(source, folder / "floats"), floats),
    )
