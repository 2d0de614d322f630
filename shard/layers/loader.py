"""Builds layers from a checkpoint, reading only this rank's share of each matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from shard.checkpoint import (
    Checkpoint,
    Matrix,
    TensorError,
    as_dense,
    can_fuse,
    concatenate,
    fusable_runs,
    interleave,
    read_together,
    take_rows,
)
from shard.distributed.group import Group
from shard.kernels.backend import Backend, Gate
from shard.kernels.weights import Weight
from shard.layers.embedding import Embedding, OutputHead
from shard.layers.linear import Linear, Part, detach_order, reordered
from shard.layers.placement import Layer, Placement
from shard.layers.split import length, share, shares

_ALIGNMENT = 32  # kernels like rows and columns in multiples of this


@dataclass(frozen=True)
class Source:
    """A piece of one of the checkpoint's matrices. A span left as None is the whole axis."""

    name: str
    shape: tuple[int, int]  # of the whole matrix: outputs, then inputs
    rows: slice | None = None
    columns: slice | None = None
    needs_bias: bool = False  # a bias that the checkpoint has is applied in any case
    transposed: bool = False  # whether a dense or FP8 matrix is stored as [inputs, outputs]
    keep_dense: bool = False  # whether `--quantize` leaves it alone
    picked: Tensor | None = None  # those of `rows` that are kept, counted from its start

    def pick(self, rows: Tensor) -> "Source":
        """Keep the rows of the whole matrix that a tensor on the host lists, in its order."""
        first, last = int(rows.min()), int(rows.max())
        return replace(self, rows=slice(first, last + 1), picked=rows.flatten() - first)

    @property
    def outputs(self) -> int:
        return length(self.row_span) if self.picked is None else len(self.picked)

    @property
    def row_span(self) -> slice:
        return self.rows or slice(0, self.shape[0])

    @property
    def column_span(self) -> slice:
        return self.columns or slice(0, self.shape[1])


class Loader:
    """Reads one model. Names are those that transformers gives its layers."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, group: Group, placement: Placement
    ) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.group = group
        self.placement = placement
        self.projections: list[Linear] = []  # all that were built
        self._roots = {name.partition(".")[0] for name in checkpoint.headers}

    def layers(self, count: int, load: Callable[[int], Layer]) -> list[Layer]:
        """Load the decoder layers, placing each before the next is read."""
        return [self.placement.layer(index, load(index)) for index in range(count)]

    def has(self, name: str) -> bool:
        return self.checkpoint.has(self._stored(name))

    def has_matrix(self, name: str) -> bool:
        return self.checkpoint.has_matrix(self._stored(name))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.checkpoint.headers[self._stored(name)].shape)

    def tensor(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """A tensor that every rank holds whole."""
        device = self.backend.device
        return self.checkpoint.tensor(self._stored(name), shape, device=device, dtype=dtype)

    def dense(self, source: Source) -> Tensor:
        """A small matrix that every rank holds whole and dense, however it is stored."""
        matrix = self._matrix(replace(source, keep_dense=True))
        if isinstance(matrix, Tensor):
            return matrix.contiguous()
        columns, order = matrix.dequantize(), matrix.input_order
        if order is not None:
            columns = columns.new_zeros(source.shape).index_add_(
                1, order.to(columns.device), columns
            )
        return columns.to(self.backend.dtype).contiguous()

    def matrices(self, sources: Sequence[Source]) -> Sequence[Matrix]:
        """The matrices, not yet packed, of sources that differ only in their names."""
        device, reader = self.backend.device, self.checkpoint.packed_reader
        if (first := sources[0]).rows is None and first.columns is None:
            names = (self._stored(each.name) for each in sources)
            readers = [reader(name, first.shape, device, first.transposed) for name in names]
            if matrices := read_together(readers):
                return matrices
        return [self._matrix(source) for source in sources]

    def bias(self, source: Source) -> Tensor | None:
        """The bias of a source's rows, if it has one."""
        if source.needs_bias:
            return self._rows(f"{source.name}.bias", source.shape[:1], source.row_span)
        return self.checkpoint.bias(
            self._stored(source.name),
            source.shape[0],
            rows=source.row_span,
            device=self.backend.device,
            dtype=self.backend.dtype,
        )

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return self.checkpoint.kv_scales(self._stored(attention))

    def projection(self, *sources: Source) -> Linear:
        """The sources' rows, one after another. Every rank computes outputs of its own."""
        return self._projection(sources, [self._matrix(source) for source in sources])

    def summed_projection(self, source: Source) -> Linear:
        """Every rank multiplies columns of its own, and the results are added up."""
        return self._summed_projection(source, self._matrix(source))

    def inner_share(self, down: Source) -> slice:
        """This rank's share of an MLP's width, in whole groups of the matrix that ends the MLP."""
        width = down.shape[1]
        if self.group.size == 1:
            return slice(0, width)
        unit = self.checkpoint.describe(self._stored(down.name), down.shape).group_size or width
        return share(width, self.group, unit if width >= unit * self.group.size else _ALIGNMENT)

    def gated_projections(
        self, gate: Source, up: Source, down: Source, activation: Gate
    ) -> tuple[Linear, Linear]:
        """The two projections of a gated MLP. Only the second may read the first one's result."""
        pair = [self._matrix(gate), self._matrix(up)]
        last, order = detach_order(self._matrix(down), length(down.column_span))
        if order is not None:
            # If gate and up give their outputs in the order that down wants, it needs no gather.
            order = order.long()
            pair = [take_rows(matrix, order) for matrix in pair]
        first = self._projection((gate, up), pair, activation, row_order=order)
        first.feeds = self._summed_projection(down, last, column_order=order)
        return first, first.feeds

    def vocabulary(
        self, embedding: str, head: Source, *, tied: bool, split: bool = True
    ) -> tuple[Embedding, OutputHead]:
        """The embedding table and the output head, which has the table's shape.

        Without `split`, the table is whole and dense, for a model that does its own lookup.
        """
        group = self.group if split else Group()
        spans = shares(head.shape[0], group.size, _ALIGNMENT)
        head = replace(head, rows=spans[group.rank], keep_dense=True)
        if not (tied or self.checkpoint.has_matrix(head.name)):
            raise TensorError(
                f"The checkpoint has no {head.name}.weight of shape {list(head.shape)}, and "
                "config.json does not set tie_word_embeddings."
            )
        if tied and self.has(f"{head.name}.weight") and not self.has(f"{embedding}.weight"):
            embedding = head.name

        table, unpack = self.checkpoint.embedding_table(
            self._stored(embedding),
            head.shape,
            head.row_span,
            self.backend.device,
            self.backend.dtype,
        )
        if unpack and not split:
            table, unpack = unpack(table), None
        weight: Weight
        shares_table = tied and not self._has_own_head(embedding, head)
        if shares_table and unpack is None:
            weight = table
        else:
            table = self.placement.embedding(table)
            weight = self._pack(
                self._matrix(replace(head, name=embedding) if shares_table else head)
            )
        widths = tuple(length(span) for span in spans)
        return (
            Embedding(table, head.row_span.start, group, unpack),
            OutputHead(self.backend, weight, self.bias(head), group, widths),
        )

    def _has_own_head(self, embedding: str, head: Source) -> bool:
        """A tied model's files may hold a copy of the table, or a head that was trained apart."""
        if embedding == head.name or not self.has(f"{head.name}.weight"):
            return self.checkpoint.is_packed(head.name)
        table = self._stored(f"{embedding}.weight")
        return not self.checkpoint.are_copies(table, f"{head.name}.weight", head.shape)

    def _stored(self, name: str) -> str:
        """Files that were saved from a model's trunk alone lack the first word of each name."""
        root, _, rest = name.partition(".")
        return rest if root not in self._roots and rest.partition(".")[0] in self._roots else name

    def _rows(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        return self.checkpoint.tensor(
            self._stored(name),
            shape,
            rows=rows,
            device=self.backend.device,
            dtype=self.backend.dtype,
        )

    def _on_host(self, source: Source, rows: slice) -> Tensor:
        return as_dense(self._matrix(replace(source, rows=rows, columns=None, picked=None), "cpu"))

    def _matrix(self, source: Source, device: str | None = None) -> Matrix:
        matrix = self.checkpoint.matrix(
            self._stored(source.name),
            source.shape,
            rows=source.row_span,
            columns=source.column_span,
            device=device or self.backend.device,
            dtype=self.backend.dtype,
            transposed=source.transposed,
            keep_dense=source.keep_dense,
        )
        return matrix if source.picked is None else take_rows(matrix, source.picked)

    def _pack(self, matrix: Matrix) -> Weight:
        return matrix.contiguous() if isinstance(matrix, Tensor) else self.backend.pack(matrix)

    def _summed_projection(
        self, source: Source, matrix: Matrix, column_order: Tensor | None = None
    ) -> Linear:
        projection = self._projection((source,), [matrix], column_order=column_order)
        if self.group.size > 1:
            projection.summed_over = self.group
        if self.group.rank > 0:
            projection.bias = None
        return projection

    def _projection(
        self,
        sources: Sequence[Source],
        matrices: list[Matrix],
        gate: Gate | None = None,
        *,
        row_order: Tensor | None = None,
        column_order: Tensor | None = None,
    ) -> Linear:
        """Fuse and pack matrices, whose rows or columns are already in any order given."""
        if gate is None:
            matrices = [concatenate(run) for run in fusable_runs(matrices)]
        elif can_fuse(matrices):
            matrices = [interleave(*matrices)]
        ends = list(accumulate(source.outputs for source in sources))
        orders = [source.picked if row_order is None else row_order for source in sources]
        parts = tuple(
            Part(
                source.name,
                source.shape,
                reordered(source.row_span, orders[index]),
                reordered(source.column_span, column_order),
                slice(index, ends[-1], 2) if gate else slice(end - source.outputs, end),
                partial(self._on_host, source),
            )
            for index, (source, end) in enumerate(zip(sources, ends, strict=True))
        )
        projection = Linear(
            self.backend,
            parts,
            tuple(self._pack(matrix) for matrix in matrices),
            inputs=length(sources[0].column_span),
            outputs=ends[-1],
            bias=self._joined_bias(sources, parts, ends[-1], orders),
            gate=gate,
        )
        self.projections.append(projection)
        return projection

    def _joined_bias(
        self,
        sources: Sequence[Source],
        parts: Sequence[Part],
        outputs: int,
        orders: Sequence[Tensor | None],
    ) -> Tensor | None:
        joined = None
        for source, part, order in zip(sources, parts, orders, strict=True):
            if (bias := self.bias(source)) is not None:
                joined = bias.new_zeros(outputs) if joined is None else joined
                joined[part.outputs] = bias if order is None else bias[order]
        return joined
