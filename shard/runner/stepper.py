"""The device memory of one plan, and the steps over it: draft, run the model, choose."""

from bisect import bisect_left
from itertools import product
from typing import NamedTuple, cast

from torch import Tensor

from shard.adapters import AdapterPool
from shard.config import Settings
from shard.decoding import Guide, Watermark, create_drafter, create_sampler
from shard.decoding.drafter import runs
from shard.decoding.model_drafters import SmallModelDrafter, create_model_drafter
from shard.kernels.batch import PADDING_ROW, Batch, KVCache
from shard.memory import HostSlab, MemoryPlan, Purpose
from shard.models import Model
from shard.models.heads import Head
from shard.runner.backlog import Backlog
from shard.runner.commands import ApplyMasks, Step, most_shared_prefixes
from shard.runner.finisher import Finisher
from shard.runner.graphs import Graph, bucket_sizes, prepare_graphs
from shard.runner.prefiller import Prefiller, Samples, upload_chunks
from shard.runner.speculation import Speculation
from shard.runner.staged_batch import StagedBatch
from shard.runner.swapper import Swapper
from shard.runner.transfer import Scores, StepFuture, Stopwatch, Tables


class _Shape(NamedTuple):
    """All that tells one graph of the decode step from another."""

    size: int
    drafts: int
    shares: bool  # it reads shared prefixes once
    adapted: bool
    whole: bool  # or it stops before the logits, for a step that is guided or ranks them


class Stepper:
    """The KV cache and the tables of one memory plan, and the steps over them. Nothing moves."""

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        settings: Settings,
        adapters: AdapterPool | None,
        host_kv: HostSlab | None,
    ) -> None:
        self._model, self._limits, self._device = model, plan.limits, model.backend.device
        limits, plain = plan.limits, model.backend.name == "torch"
        self.speculation = Speculation.of(model, limits, settings)
        if isinstance(model.draft, Head):  # first, since it lets go of the last plan's buffer
            model.draft.reserve_taps(limits.step_tokens)
        self._cache = cache = KVCache(
            model.spec.caches,
            limits.pool_blocks,
            plan.kv_dtype,
            self._device,
            limits.rows + limits.snapshots,
            self.speculation.tokens,
        )
        self._sampler = create_sampler(limits.rows, self._device, plain=plain)
        self._tables = Tables(
            limits.rows, limits.max_total_tokens, len(limits.windows), self._device
        )
        caches = [cache]
        if model.draft:
            specs, blocks = model.draft.spec.caches, self._tables.draft_blocks
            caches.append(KVCache(specs, limits.pool_blocks, plan.kv_dtype, self._device))
            self._drafter = create_model_drafter(model, caches[-1], blocks, self._sampler)
        else:
            self._drafter = create_drafter(self._device, plain=plain)
        self._backlog: Backlog | None = None
        if isinstance(model.draft, Head):
            taps = model.draft.taps
            self._backlog = Backlog(taps, self._drafter, self._tables, limits.step_tokens)
        self._swapper = host_kv and Swapper(
            caches, host_kv.bytes.view(limits.host_blocks, -1), plan.bytes[Purpose.SWAP_BUFFERS]
        )
        self._prefiller = Prefiller(model, cache, self._tables, limits)
        watermark = Watermark(settings.watermark_gamma, settings.watermark_delta)
        self._finisher = Finisher(model, cache, self._tables, self._sampler, watermark)
        self._sizes = bucket_sizes(min(limits.rows, limits.step_tokens))
        self._staged = StagedBatch(self._sizes[-1], self._device)
        self._cascades = settings.cascades
        self._graphs: dict[_Shape, Graph[Samples | Tensor]] = {}
        self._adapters = adapters
        self._graphs_have_dora = adapters is not None and adapters.has_dora
        self._unmasked: tuple[Step, Samples, Scores | None] | None = None

    def prepare(self, adapters: bool, *, capture: bool) -> int:
        """Capture, or just run, each shape of step on padding rows. Returns how many."""
        draft, counts = self._model.draft, self.speculation.counts
        if capture and draft and not draft.graph_safe:
            counts = ()  # such steps run eagerly
        extents = {
            (self._bucket(size, drafts), drafts, False)
            for size in self._sizes
            for drafts in (0, *counts)
        }
        if self._cascades:
            extents |= {(size, 0, True) for size in self._sizes if most_shared_prefixes(size)}
        shapes = [
            _Shape(*extent, adapted, whole)
            for extent, adapted, whole in product(extents, {False, adapters}, (True, False))
        ]
        shapes.sort(key=lambda shape: (shape.size * (1 + shape.drafts), shape), reverse=True)
        self._graphs = prepare_graphs(self._decode, shapes, capture=capture)
        count = len(shapes)
        if largest := self._graphs.get(_Shape(self._sizes[-1], 0, False, False, whole=False)):
            count += self._finisher.capture(self._sizes, cast(Graph[Samples], largest))
        count += self._prefiller.prepare(adapters, capture=capture)
        if self._backlog:
            count += self._backlog.prepare(capture=capture, pool=self._prefiller.pool)
        return count

    def run(self, command: Step | ApplyMasks) -> StepFuture | None:
        """Queue a step. A guided one stops before the logits, and ApplyMasks finishes it."""
        if isinstance(command, ApplyMasks):
            return self._apply_masks(command.guides)
        if self._backlog:
            self._backlog.make_way(self._padded(command.decoding) if command.plain else [])
        if not self.speculation.adaptive or command.chunks:
            return self._start(command)
        stopwatch = Stopwatch(self._device)
        if future := self._start(command):
            stopwatch.stop()
            future.stopwatch = stopwatch
        return future

    def _start(self, step: Step) -> StepFuture | None:
        self._unmasked = None  # that of a step which failed before its masks
        if self._swapper and step.swaps:
            self._swapper.run(step.swaps)
        if step.new_blocks or step.new_requests:
            self._tables.update(step.new_blocks, step.new_requests)
        if step.catch_up:
            assert isinstance(self._drafter, SmallModelDrafter)
            self._drafter.catch_up(self._tables.tokens, *upload_chunks(step.catch_up, self._device))
        # A prompt needs no options until it is sampled, so the device starts on it first.
        prefilled = self._prefiller.run(step, self._may_replay(step)) if step.chunks else None
        if step.new_requests:
            self._sampler.assign({each.row: each.options for each in step.new_requests})
        output, scores = prefilled or (self._replay(step), None)
        if isinstance(output, Tensor):
            return StepFuture(step, output)
        if step.guided:
            self._unmasked = step, output, scores
            return None
        return self._finish(step, output, scores, [])

    def _apply_masks(self, guides: list[Guide]) -> StepFuture:
        unmasked, self._unmasked = self._unmasked, None
        if unmasked is None:
            raise RuntimeError("no step is waiting for guides")
        return self._finish(*unmasked, guides)

    def _may_replay(self, step: Step) -> bool:
        """Graphs that were captured before any DoRA adapter was loaded leave out its work."""
        needs_dora = step.adapted and self._adapters is not None and self._adapters.has_dora
        return self._graphs_have_dora or not needs_dora

    def _bucket(self, count: int, drafts: int) -> int:
        size = self._sizes[bisect_left(self._sizes, count)]
        return min(size, self.speculation.most_requests(drafts)) if drafts else size

    def _padded(self, rows: list[int]) -> list[int]:
        return rows + [PADDING_ROW] * (self._bucket(len(rows), 0) - len(rows))

    def _replay(self, step: Step) -> Samples | Tensor:
        """Run a step of decoding alone."""
        self._staged.update(step)
        size = self._bucket(len(step.decoding), step.drafts)
        whole = not (step.guided or step.top_n)
        shape = _Shape(size, step.drafts, bool(step.shared), step.adapted, whole)
        if (graph := self._graphs.get(shape)) is None or not self._may_replay(step):
            return self._decode(shape)
        graph.replay()
        return graph.output

    def _decode(self, shape: _Shape) -> Samples | Tensor:
        """What a graph holds: from the staged rows to packed results, or to hidden states."""
        rows, history, drafts = self._staged.rows[: shape.size], self._tables.tokens, None
        positions = self._tables.cursors[rows]
        if shape.drafts:
            drafts = self._drafter.draft(history, rows, positions, shape.drafts)
            rows, positions = runs(rows, positions, 1 + shape.drafts)
            places = tuple(each.view(shape.size, -1)[:, 1:] for each in (rows, positions))
            history[places] = drafts
        batch = Batch(
            positions=positions,
            rows=rows,
            block_table=self._tables.blocks,
            cache=self._cache,
            decode_tokens=len(rows),
            drafts=shape.drafts,
            sharing=self._staged.sharing(shape.size) if shape.shares else None,
            adapter_slots=self._tables.adapter_slots[rows] if shape.adapted else None,
        )
        hidden = self._model.forward(history[rows, positions], batch)
        if not shape.whole:
            return Samples(hidden, rows, positions, batch, drafts)
        _, packed = self._finisher.choose(self._model.logits(hidden), rows, positions, drafts)
        if shape.drafts:
            self._follow(batch)
        return packed

    def _finish(
        self, step: Step, samples: Samples, scores: Scores | None, guides: list[Guide]
    ) -> StepFuture:
        future = self._finisher.finish(step, samples, scores, guides)
        if not step.plain:
            self._follow(samples.batch)  # last, so that no token waits for it
        return future

    def _follow(self, batch: Batch) -> None:
        """For any step but a plain one, which is left to the backlog."""
        self._drafter.follow(self._tables.tokens, batch.rows, batch.positions, self._tables.cursors)
