"""For models that take one batch as one set of tensors."""

import numpy as np

from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import Tensors
from stoker.tensor.call import Call


def stack(calls: list[Call]) -> Tensors:
    """Arrays that are aligned, and that the model may write to."""
    if len(calls) == 1:
        return {
            name: np.require(each, None, ("C", "A", "W")) for name, each in calls[0].inputs.items()
        }
    return {name: np.concatenate([call.inputs[name] for call in calls]) for name in calls[0].inputs}


def deal_out(calls: list[Call], outputs: Tensors, is_batched: bool) -> None:
    """Sends each call its own rows."""
    num_rows = sum(call.num_rows for call in calls)
    for name, tensor in outputs.items() if is_batched else ():
        if tensor.shape[:1] != (num_rows,):
            raise StokerError(
                f"the model gave {name!r} the shape {list(tensor.shape)} for a batch of {num_rows}"
            )
    end = 0
    for call in calls:
        start, end = end, end + call.num_rows
        call.send({n: t[start:end] for n, t in outputs.items()} if len(calls) > 1 else outputs)
        call.finish()
