"""GPTQ's packing. A word has neighbouring inputs of one output, or neighbouring zero points."""

from math import ceil
from typing import NamedTuple

from umbel.checkpoints.quantisation.bits import Bytes, Codes, transposed, unpacked
from umbel.checkpoints.quantisation.integers import Integers, groups_of
from umbel.checkpoints.quantisation.parts import INT32, MatrixParts, StoredMatrix
from umbel.model.weights import Tensor


class Gptq(NamedTuple):
    bits: int
    group_size: int | None  # None for the whole row
    symmetric: bool
    activation_order: bool
    version: int  # the first stores each zero point less 1, and 0 wraps round
    dtype: str = "gptq"

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        return name.removesuffix("qweight") if name.endswith(".qweight") else None

    def matrix(self, parts: MatrixParts) -> StoredMatrix:
        words = parts.take("qweight", INT32, (None, None))  # [inputs * bits / 32, outputs]
        inputs, outputs = words.shape[0] * 32 // self.bits, words.shape[1]
        size = min(self.group_size or inputs, inputs)
        count = ceil(inputs / size)
        scales = parts.scales("scales", (count, outputs))
        packed = parts.take("qzeros", INT32, (count, ceil(outputs * self.bits / 32)))
        zeros = Tensor(scales.shape, self.dtype, lambda a, b: self._zeros(packed, a, b, outputs))
        is_symmetric = bool((zeros.whole() == 1 << self.bits - 1).all())
        if self.symmetric and not is_symmetric:
            raise ValueError(
                f"sym is on, but {parts.stem}qzeros is not symmetric in version {self.version} of "
                "checkpoint_format"
            )
        groups = groups_of(parts, "g_idx", inputs, size, needed=self.activation_order)
        codes = Codes.along_rows(transposed(words), self.bits, inputs)
        own_zeros = None if is_symmetric else zeros.transposed()
        integers = Integers(codes, self.bits, scales.transposed(), own_zeros, groups)
        return integers.matrix(self.dtype, {"": words, "_scale": scales, "_zero": zeros})

    def _zeros(self, packed: Tensor, start: int, stop: int, outputs: int) -> Bytes:
        zeros = unpacked(packed.read(start, stop), self.bits, outputs)
        if self.version == 1:
            zeros += 1
            zeros &= (1 << self.bits) - 1
        return zeros
