"""A linear layer: one or more of the checkpoint's matrices, applied to the same input."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from shard.distributed.group import Group
from shard.kernels.backend import Backend, Gate
from shard.kernels.batch import Batch
from shard.kernels.reference import apply_gate
from shard.kernels.weights import PackedWeight, QuantizedWeight, Weight

Quantized = TypeVar("Quantized", QuantizedWeight, PackedWeight)

Correction = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes x [T, inputs], adapter slots [T] and an addend [T, outputs] or None, and returns that
addend plus what each token's adapter adds to the product. It changes none of its arguments.

Before a gate it goes first. Otherwise the addend is the product itself, so the two can overlap."""


@dataclass(frozen=True)
class Part:
    """Where a projection's outputs come from: `y[:, outputs] = x @ W[rows][:, columns].T`."""

    name: str  # of W's layer, as in "model.layers.0.self_attn.q_proj"; parts may share one
    shape: tuple[int, int]  # of the whole of W
    rows: slice | Tensor  # a tensor of indices is on the host
    columns: slice | Tensor
    outputs: slice  # counted before the gate; in steps of 2 where there is one
    read: Callable[[slice], Tensor]  # some rows of the whole of W, from its files, in float32


@dataclass(eq=False)
class Linear:
    backend: Backend
    parts: tuple[Part, ...]
    weights: tuple[Weight, ...]  # one for each run of parts that can be fused
    inputs: int
    outputs: int  # counted before the gate
    bias: Tensor | None = None  # [outputs]
    gate: Gate | None = None
    summed_over: Group | None = None  # set when each rank has only some of the inputs
    correction: Correction | None = None
    feeds: "Linear | None" = None  # set when nothing else reads the result

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """Return the projection of x [T, inputs], plus `residual`."""
        group = self.summed_over
        addend = residual if group is None or group.rank == 0 else None
        slots, correction = batch.adapter_slots, self.correction
        if slots is not None and correction is not None and self.gate is not None:
            addend = correction(x, slots, addend)
        if len(self.weights) == 1:
            y = self.backend.linear(
                x,
                self.weights[0],
                bias=self.bias,
                addend=addend,
                gate=self.gate,
                feeds=only_reader(self.feeds),
            )
        else:
            y = self._part_by_part(x, addend)
        if slots is not None and correction is not None and self.gate is None:
            y = correction(x, slots, y)
        return y if group is None else group.all_reduce(y)

    def bare(self, x: Tensor) -> Tensor:
        """Return this rank's `x @ W.T` [T, outputs], with no bias, adapter or gate."""
        if len(self.weights) == 1:
            return self.backend.linear(x, self.weights[0])
        parts = [self.backend.linear(x, weight) for weight in self.weights]
        return torch.cat(parts, 1) if self.gate is None else torch.stack(parts, 2).flatten(1)

    def weight_of(self, part: Part) -> Weight:
        """The matrix that holds a part."""
        ends = list(accumulate(weight.shape[0] for weight in self.weights))
        if self.gate is not None and len(ends) > 1:  # the two take turns
            return self.weights[part.outputs.start]
        return self.weights[bisect_right(ends, part.outputs.start)]

    def take_input_order(self) -> Tensor | None:
        """If the matrix permutes its inputs, leave that to the caller, and return the order."""
        columns = self.parts[0].columns
        if len(self.weights) > 1 or not isinstance(columns, slice):
            return None
        weight, order = detach_order(self.weights[0], self.inputs)
        self.weights, columns = (weight,), reordered(columns, order)
        self.parts = tuple(replace(part, columns=columns) for part in self.parts)
        return order

    def _part_by_part(self, x: Tensor, addend: Tensor | None) -> Tensor:
        y = self.bare(x)
        if self.bias is not None:
            y += self.bias
        if addend is not None:
            y += addend
        return y if self.gate is None else apply_gate(y, self.gate).to(x.dtype)


def only_reader(projection: Linear | None) -> Weight | None:
    """A projection's matrix, if nothing else reads its inputs. Adapters read them unquantized."""
    if projection is None or len(projection.weights) > 1 or projection.correction is not None:
        return None
    return projection.weights[0]


def detach_order(
    matrix: Quantized | Tensor, inputs: int
) -> tuple[Quantized | Tensor, Tensor | None]:
    """Take off a matrix's input order, unless uneven groups make it name some inputs twice."""
    if isinstance(matrix, Tensor) or (order := matrix.input_order) is None or len(order) != inputs:
        return matrix, None
    return replace(matrix, input_order=None), order


def reordered(span: slice, order: Tensor | None) -> slice | Tensor:
    """Some rows or columns of a `Part`, in another order."""
    if order is None:
        return span
    # A dry run of the loader has orders without values.
    places = torch.arange(len(order)) if order.is_meta else order.cpu()
    return places + span.start
