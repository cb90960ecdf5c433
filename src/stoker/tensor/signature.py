"""What a model's config says of its tensors: checks on requests, reshapes and labels."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from stoker.protocol.datatypes import DATATYPES, Tensor, as_tensor
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.predictor import InferRequest, ModelInfo, Tensors
from stoker.tensor.kserve.protos import ModelConfig
from stoker.tensor.padding import Padding

_MAX_LAYOUTS = 1024


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Whether a shape matches a pattern. -1 stands for any size, on either side."""
    return len(shape) == len(pattern) and all(
        size == wanted or -1 in (size, wanted) for size, wanted in zip(shape, pattern, strict=True)
    )


class Signature:
    def __init__(
        self, config: ModelConfig, info: ModelInfo, labels: Mapping[str, Sequence[str]]
    ) -> None:
        self._info = info
        self._labels = labels
        self._padding = Padding.of(config, info)
        self._inputs = {spec.name: spec for spec in info.inputs}
        self._outputs = {spec.name: spec for spec in info.outputs}
        self._required = {spec.name for spec in info.inputs if not spec.is_optional}
        self._checked: dict[Hashable, int] = {}  # layouts that have passed, and their rows
        batch_axis = [-1] if info.max_batch_size else []
        self._input_reshapes, self._output_reshapes = (
            {e.name: (*batch_axis, *e.reshape.shape) for e in entries if e.HasField("reshape")}
            for entries in (config.input, config.output)
        )
        self._is_plain = self._padding is None and not self._output_reshapes

    def prepare_inputs(self, request: InferRequest) -> tuple[Tensors, int]:
        """Checks a request. Returns its inputs, padded and reshaped, and its batch size."""
        inputs = request.inputs
        try:
            layout = tuple([(name, each.dtype, each.shape) for name, each in inputs.items()])
        except AttributeError:
            raise RequestError("an input is no tensor") from None
        key = layout, tuple(request.outputs.items())
        if (num_rows := self._checked.get(key)) is None:
            self._check(request)
            if len(self._checked) == _MAX_LAYOUTS:
                self._checked.clear()
            num_rows = self._checked[key] = self._num_rows(inputs)
        if self._padding is not None:
            inputs = self._padding.pad(inputs)
        if self._input_reshapes:
            inputs = dict(inputs)
            for name in self._input_reshapes.keys() & inputs.keys():
                seen, taken = self._inputs[name].shape, self._input_reshapes[name]
                inputs[name] = _reshaped(inputs[name], seen, taken)
        return inputs, num_rows

    def _check(self, request: InferRequest) -> None:
        inputs, model = request.inputs, self._info.name
        for name, tensor in inputs.items():
            self._check_input(name, tensor)
        if not self._required <= inputs.keys():
            missing = ", ".join(map(repr, sorted(self._required - inputs.keys())))
            raise RequestError(f"the model {model!r} needs the input {missing}")
        for name, num_classes in request.outputs.items():
            if name not in self._outputs:
                known = ", ".join(self._outputs)
                raise RequestError(f"the model {model!r} has no output {name!r}; it has {known}")
            if num_classes < 0 or (num_classes and self._outputs[name].datatype == "BYTES"):
                raise RequestError(f"the output {name!r} cannot be classified")

    def prepare_outputs(self, request: InferRequest, produced: Tensors) -> Tensors:
        """The outputs that were asked for, as clients see them."""
        wanted = request.outputs or self._outputs
        if self._is_plain and [*produced] == [*wanted] and not any(request.outputs.values()):
            return produced
        outputs = {}
        for name in wanted:
            if (tensor := produced.get(name)) is None:
                continue
            if (given := self._output_reshapes.get(name)) is not None:
                if not fits(tensor.shape, given):
                    raise StokerError(
                        f"the model gave {name!r} the shape {list(tensor.shape)}, not {list(given)}"
                    )
                tensor = _reshaped(tensor, given, self._outputs[name].shape)
            if self._padding is not None:
                tensor = self._padding.trim(request.inputs, name, tensor)
            num_classes = request.outputs.get(name)
            outputs[name] = self._classified(name, tensor, num_classes) if num_classes else tensor
        return outputs

    def _check_input(self, name: str, tensor: Tensor) -> None:
        if (spec := self._inputs.get(name)) is None:
            raise RequestError(
                f"the model {self._info.name!r} has no input {name!r}; "
                f"it has {', '.join(self._inputs)}"
            )
        if (datatype := DATATYPES[tensor.dtype]) != spec.datatype:
            raise RequestError(f"the input {name!r} must be {spec.datatype}, not {datatype}")
        if not fits(tensor.shape, spec.shape):
            note = ", the first axis being the batch" if self._info.max_batch_size else ""
            raise RequestError(
                f"the input {name!r} must have the shape {list(spec.shape)}{note}, "
                f"not {list(tensor.shape)}"
            )

    def _num_rows(self, inputs: Tensors) -> int:
        if not (limit := self._info.max_batch_size) or not inputs:
            return 1
        sizes = {len(tensor) for tensor in inputs.values()}
        if len(sizes) > 1:
            raise RequestError(f"the inputs must have one batch size, not {sorted(sizes)}")
        if not 0 < (num_rows := sizes.pop()) <= limit:
            raise RequestError(f"the batch size must be from 1 to {limit}, not {num_rows}")
        return num_rows

    def _classified(self, name: str, tensor: Tensor, num_classes: int) -> Tensor:
        """Triton's classification: the best classes of each row, as `score:index:label`."""
        labels = self._labels.get(name, ())
        is_batched = self._info.max_batch_size and tensor.ndim
        rows = tensor.reshape(
            len(tensor) if is_batched else 1, tensor[:1].size if is_batched else -1
        )
        form = "{:d}:{}" if tensor.dtype.kind in "biu" else "{:f}:{}"
        classes = []
        for row in rows:
            best = np.argsort(-row.astype(np.float64), kind="stable")[:num_classes].tolist()
            texts = [form.format(row[index].item(), index) for index in best]
            named = (f":{labels[index]}" if index < len(labels) else "" for index in best)
            classes.append([text + label for text, label in zip(texts, named, strict=True)])
        return as_tensor(np.array(classes if is_batched else classes[0], object))


def _reshaped(tensor: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Reshapes from the pattern `old` to `new`. The variable sizes carry over, in order."""
    variable = (size for size, known in zip(tensor.shape, old, strict=True) if known == -1)
    return tensor.reshape([next(variable) if size == -1 else size for size in new])
