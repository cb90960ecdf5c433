"""A Python model's tensors, to and from PyTorch."""

import numpy as np
import pytest
import torch
from support.tensors import SAMPLES, assert_same

from stoker.tensor.repository.python_backend.utils import Tensor, TritonModelException


@pytest.mark.parametrize("as_capsule", [False, True])
@pytest.mark.parametrize("datatype", ["BF16", "FP16", "FP32", "INT64", "BOOL"])
def test_values_and_types_cross_without_a_copy(datatype, as_capsule):
    array = SAMPLES[datatype].copy()
    tensor = Tensor("x", array)
    theirs = torch.from_dlpack(tensor.to_dlpack() if as_capsule else tensor)
    assert str(theirs.dtype) == f"torch.{array.dtype}"
    np.testing.assert_array_equal(theirs.double().numpy(), array.astype(np.float64))
    ours = Tensor.from_dlpack("y", torch.utils.dlpack.to_dlpack(theirs) if as_capsule else theirs)
    assert_same(ours.as_numpy(), array)
    assert torch.from_dlpack(ours.to_dlpack()).data_ptr() == array.ctypes.data


def test_what_cannot_cross_is_named():
    with pytest.raises(TritonModelException, match="strings"):
        Tensor("x", SAMPLES["BYTES"]).to_dlpack()
    Tensor.from_dlpack("x", capsule := Tensor("x", SAMPLES["BF16"]).to_dlpack())
    for given in (capsule, [1]):
        with pytest.raises(TritonModelException, match="never used"):
            Tensor.from_dlpack("x", given)
