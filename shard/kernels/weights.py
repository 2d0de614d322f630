"""A quantized matrix, before and after a backend packs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor
from torch.nn.functional import pad

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BY_ROW = ("values", "scales", "zeros", "offsets", "super_scales", "super_offsets")


class Encoding(Enum):
    """How a stored value becomes a weight. Every checkpoint format is read into one of these."""

    INTEGER = "integers"  # (value - zero) * scale
    OFFSET_INTEGER = "integers with offsets"  # value * scale + offset
    E4M3 = "FP8"  # the float with these 8 bits, times the scale
    E2M1 = "FP4"  # the float with these 4 bits, times a scale that is an E4M3 or a power of two
    CODE_BOOK = "codes"  # code_book[value] * scale


@dataclass(frozen=True)
class WeightFormat:
    """All that a kernel's choice and a packed size depend on, beside the shape."""

    encoding: Encoding
    bits: int
    group_size: int
    super_group_size: int | None = None
    code_book: tuple[float, ...] | None = None

    @property
    def companions(self) -> dict[str, torch.dtype]:
        """The tensors beside a matrix's values, each with a type that holds its numbers exactly."""
        nested = self.super_group_size is not None
        if self.encoding is Encoding.INTEGER:
            return {"scales": torch.float32, "zeros": torch.uint8}
        if self.encoding is Encoding.OFFSET_INTEGER:
            types = dict.fromkeys(("scales", "offsets"), torch.int8 if nested else torch.float16)
            return types | dict.fromkeys(("super_scales", "super_offsets") * nested, torch.float16)
        if self.encoding is Encoding.E2M1:
            return {"scales": torch.bfloat16} | ({"super_scales": torch.float32} if nested else {})
        return {"scales": torch.float32}

    def __str__(self) -> str:
        kind = "" if self.encoding is Encoding.INTEGER else f" ({self.encoding.value})"
        return f"{self.bits} bits{kind} in groups of {self.group_size}"


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix W of N outputs by K inputs, with the very numbers that its checkpoint holds.

    Column k belongs to group `k // group_size`, so only the last group can be short. The tensors
    may all have a leading axis of experts, which `stacked_by_rows` removes for `Backend.pack`.
    """

    values: Tensor  # [N, K] uint8, below 2**bits
    scales: Tensor  # [N, G], at the precision they were stored in
    zeros: Tensor | None  # [N, G] uint8 in the range of the values, for INTEGER
    group_size: int
    bits: int
    # [K] int32: column k multiplies input `input_order[k]`. To fill up an uneven group, name any
    # input again in a column whose weights are zero.
    input_order: Tensor | None = None
    encoding: Encoding = Encoding.INTEGER
    offsets: Tensor | None = None  # [N, G], for OFFSET_INTEGER
    code_book: tuple[float, ...] | None = None  # 16 numbers from -1 to 1, for CODE_BOOK
    # Some formats keep scales and offsets to a byte, and multiply them by a finer number for each
    # run of `super_group_size` columns: NVFP4 by a float32, and GGUF's K-quants by a float16.
    super_group_size: int | None = None
    super_scales: Tensor | None = None  # [N, S]
    super_offsets: Tensor | None = None  # [N, S]

    def __post_init__(self) -> None:
        found = {name: tensor.dtype for name, tensor in self.by_row().items() if name != "values"}
        expected = self.format.companions
        strict = self.encoding is Encoding.OFFSET_INTEGER  # wider types would be rounded
        if found != expected if strict else found.keys() != expected.keys():
            raise ValueError(f"a matrix of {self.format} takes {expected}, not {found}")

    @property
    def format(self) -> WeightFormat:
        sizes = self.bits, self.group_size, self.super_group_size
        return WeightFormat(self.encoding, *sizes, self.code_book)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1]

    def by_row(self) -> dict[str, Tensor]:
        """Return the tensors that have a row for each output, by the names of their fields."""
        return {name: tensor for name in _BY_ROW if (tensor := getattr(self, name)) is not None}

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Do the same to each tensor of `by_row`, such as taking some rows or one expert."""
        return join_rows([self], lambda only: change(only[0]))

    def stacked_by_rows(self) -> "QuantizedWeight":
        """Turn E experts of N rows into one matrix of E * N rows."""
        return self.map_rows(lambda tensor: tensor.flatten(0, -2))

    def dequantize(self) -> Tensor:
        """Return W as [N, K] float32, with its columns still in `input_order`."""
        columns = self.shape[1]
        size = min(self.group_size, columns)
        weights = self._decode(pad(self.values, (0, -columns % size))).unflatten(-1, (-1, size))
        if self.zeros is not None:
            weights.sub_(self.zeros.unsqueeze(-1))
        weights.mul_(self._of_groups(self.scales, self.super_scales))
        if self.offsets is not None:
            weights.add_(self._of_groups(self.offsets, self.super_offsets))
        return weights.flatten(-2)[..., :columns]

    def _decode(self, values: Tensor) -> Tensor:
        if self.encoding is Encoding.E4M3:
            return values.view(torch.float8_e4m3fn).float()
        table = self.code_book
        if self.encoding is Encoding.E2M1:
            table = (*_E2M1_MAGNITUDES, *(-each for each in _E2M1_MAGNITUDES))
        if table is None:
            return values.float()
        return torch.tensor(table, dtype=torch.float32, device=values.device)[values.int()]

    def _of_groups(self, numbers: Tensor, factors: Tensor | None) -> Tensor:
        """Return scales or offsets as [N, G, 1] float32, times those of their super-groups."""
        numbers = numbers.float()
        if factors is not None and self.super_group_size:
            starts = torch.arange(numbers.shape[-1], device=numbers.device) * self.group_size
            numbers = numbers * factors.float()[..., starts // self.super_group_size]
        return numbers.unsqueeze(-1)


def join_rows(
    weights: Sequence[QuantizedWeight], join: Callable[[list[Tensor]], Tensor]
) -> QuantizedWeight:
    """Make one matrix of several with the same format and input order, as by `torch.cat`."""
    tensors = [weight.by_row() for weight in weights]
    joined = {name: join([each[name] for each in tensors]) for name in tensors[0]}
    return replace(weights[0], **joined)  # type: ignore[arg-type]


@dataclass(frozen=True)
class PackedWeight:
    """A quantized matrix in the layout of the backend that packed it."""

    # Only that backend can read these. It keeps no pointer to them, so their storage may move.
    tensors: tuple[Tensor, ...]
    shape: tuple[int, int]  # N and K, without padding
    format: WeightFormat
    input_order: Tensor | None = None


Weight = PackedWeight | Tensor
"""A layer's matrix: packed, or dense as [N, K] in the backend's dtype."""
