"""What one rank's part of a model costs, purpose by purpose. Every estimate is in this file."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import cast

import torch
from torch import Tensor

from shard.adapters import reserved_bytes
from shard.checkpoint import Checkpoint
from shard.config import Settings
from shard.decoding import option_bytes, sampling_bytes
from shard.kernels.backend import Backend
from shard.kernels.batch import BLOCK_SIZE
from shard.kernels.experts import ExpertStore
from shard.kernels.lora import scratch_bytes as lora_scratch_bytes
from shard.kernels.spec import BackendSpec, MetaBackend
from shard.layers import Group, Layer
from shard.layers.split import length, shares
from shard.memory import slabs
from shard.models import Draft, LayerSpec, Model, ModelSpec, load_model, load_with_draft
from shard.models.heads import Head
from shard.sizes import MIB

MOST_DRAFTED_TOKENS = 64
"""Up to here a step is bound by reading the weights, so that checking drafts is nearly free."""

GRAPHED_PROMPT_TOKENS = 640
"""Up to here, a pass with prompt chunks is a graph in any model."""

_MOST_GRAPHED_TOKENS = 2048
_PRODUCTS_PER_LAUNCHES = 135e9  # an H200 takes as long for them as a host to launch a layer

_FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_ALLOCATOR_SLACK = 80 * MIB  # torch takes memory from the driver in pieces of up to 20 MiB
_GRAPH_SLACK = 48 * MIB  # the same, in the pools of the decode graphs and of the prefill graphs
_LARGEST_USUAL_GROUP = 128  # an MLP is cut over the ranks where its groups end


class Purpose(Enum):
    """What memory is set aside for. The values label `shard_memory_bytes`."""

    RUNTIME = "runtime"
    WEIGHTS = "weights"
    DRAFT_WEIGHTS = "draft_weights"
    OFFLOAD_BUFFERS = "offload_buffers"
    EXPERT_CACHE = "expert_cache"
    SWAP_BUFFERS = "swap_buffers"
    ADAPTERS = "adapters"
    WORKSPACE = "workspace"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    GRAPHS = "graphs"
    TABLES = "tables"
    STATE = "state"
    KV = "kv"


@dataclass(frozen=True)
class StepSize:
    """The size of the largest forward pass."""

    tokens: int
    rows: int
    samples: int
    """Rows of logits: one for each request, and one for each draft."""
    snapshots: int = 0
    """Recurrent states that are kept for the prefix cache, beside one for each row."""


@dataclass(frozen=True)
class Footprint:
    """The facts about one rank's part of a model that decide its use of memory."""

    backend: BackendSpec
    spec: ModelSpec
    layers: tuple[int, ...]
    """Bytes of each decoder layer's matrices, without its routed experts."""
    other_weights: int
    embedding: int
    """The part of `other_weights` that is the embedding table, or 0 if the head shares it."""
    largest_packed: int
    """Values in the largest quantized matrix."""
    unfused_matrices: bool
    """Whether some projection's parts differ in format, and so are multiplied one by one."""
    adapters: int
    """Bytes of the preloaded adapters and the pool's directory, or 0 if adapters are off."""
    expert_sizes: tuple[int, ...] = ()
    """Bytes of one expert, for each layer that has them."""
    experts: int = 0
    """How many this rank holds of each such layer."""
    draft: "Footprint | None" = None
    """Without the embedding table and the output head, if it borrows those."""
    taps: int = 0
    """The layers whose inputs a draft head reads."""

    @property
    def weights(self) -> int:
        return self.other_weights + sum(self.layers) + self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        return self.experts * sum(self.expert_sizes)

    def kv_dtype(self, settings: Settings) -> torch.dtype:
        return _FP8_DTYPES.get(settings.kv_cache_dtype, self.backend.dtype)

    def kv_block(self, settings: Settings) -> int:
        """Bytes in one block of the pool, the draft's part included."""
        draft = self.draft.kv_block(settings) if self.draft else 0
        return self.spec.cache_layout.block_bytes(self.kv_dtype(settings)) + draft

    def graphed_tokens(self, settings: Settings) -> int:
        """The most tokens in a graph with prompt chunks. A longer pass hides its own launches."""
        if settings.cpu_offload:  # its passes wait for the bus
            return GRAPHED_PROMPT_TOKENS
        tokens = _PRODUCTS_PER_LAUNCHES * settings.world_size / self.spec.products_per_layer
        tokens *= 4 if self.backend.fp8_from else 1  # twice the launches, at twice the speed
        return min(max(int(tokens), GRAPHED_PROMPT_TOKENS), _MOST_GRAPHED_TOKENS)

    def scratch(self, settings: Settings, step: StepSize, positions: int) -> dict[Purpose, int]:
        """What steps need beside weights and KV, for requests of up to `positions` tokens."""
        vocabulary = self.spec.vocab_size
        one_copy = step.samples * vocabulary * 4
        # Gathering from several ranks holds the pieces and the whole at once.
        logits = one_copy * (3 if settings.world_size > 1 else 1)
        graphs = 0
        if settings.cuda_graphs and self.backend.has_graphs:
            # They keep pools of their own, which eager steps cannot borrow. Sampling there takes
            # two copies of the logits, and each graph keeps its hidden states.
            graphs = 2 * (self._activations(settings, step.samples) + one_copy) + logits
            graphed = min(step.tokens, self.graphed_tokens(settings))
            graphs += self._activations(settings, graphed)
            graphs += _GRAPH_SLACK if graphed > GRAPHED_PROMPT_TOKENS else 0  # more of them
            graphs += one_copy // 32  # the masks that they read
            graphs += _GRAPH_SLACK if settings.cascades else 0  # twice as many decode
            graphs += _GRAPH_SLACK + (one_copy if self.draft else 0)
        layout = self.spec.cache_layout
        row = 4 * (positions + len(layout.windows) * positions // BLOCK_SIZE) + option_bytes()
        updates = MOST_DRAFTED_TOKENS * layout.update_bytes if settings.most_drafts else 0
        return {
            Purpose.WORKSPACE: self._workspace(positions),
            Purpose.ACTIVATIONS: self._activations(settings, step.tokens) + self._tapped(step),
            Purpose.LOGITS: logits + sampling_bytes(step.samples, vocabulary),
            Purpose.GRAPHS: graphs,
            Purpose.TABLES: (step.rows + 1) * row,
            Purpose.STATE: (step.rows + step.snapshots) * layout.state_bytes + updates,
        }

    def _tapped(self, step: StepSize) -> int:
        """What a head holds between passes: the taps, and some features for each row."""
        if not (self.draft and self.taps):
            return 0
        values = step.tokens * self.taps * self.spec.hidden_size
        return (
            values + (step.rows + 1) * self.draft.spec.hidden_size
        ) * self.backend.dtype.itemsize

    def _activations(self, settings: Settings, tokens: int) -> int:
        values = max(self._widest(settings, layer) for layer in self.spec.distinct_layers)
        lora = lora_scratch_bytes(tokens, settings.max_lora_rank) if self.adapters else 0
        if (
            self.draft and self.taps
        ):  # a head may norm them, and then joins its features to an embedding
            values = max(values, (2 * self.taps + 6) * self.spec.hidden_size)
        draft = self.draft._activations(settings, tokens) if self.draft else 0
        return max(tokens * values * self.backend.value_bytes + lora, draft)

    def _widest(self, settings: Settings, layer: LayerSpec) -> int:
        """A token's values at the widest point of a layer: the MLP's two inputs and its product."""
        mlp = length(shares(layer.mlp_width, settings.world_size, _LARGEST_USUAL_GROUP)[0])
        inner = 3 * max(mlp, layer.qkv_width)
        values = 4 * self.spec.hidden_size + inner
        if experts := layer.experts:
            sizes = self.spec.hidden_size, experts.width, experts.top_k, experts.count
            values = max(values, 5 * self.spec.hidden_size + self.backend.expert_values(*sizes))
        values += self.backend.fp8_values(max(self.spec.hidden_size, mlp, layer.qkv_width))
        if not self.spec.fused:  # transformers' code keeps more, and at the whole model's widths
            values *= 2 * settings.world_size
        elif self.unfused_matrices:
            values += inner
        return values + (max(2 * mlp, layer.qkv_width) if self.adapters else 0)

    def _workspace(self, positions: int) -> int:
        backend, spec = self.backend, self.spec
        attention = max(
            backend.attention_workspace(
                length(heads.query), length(heads.kv) * heads.size, positions
            )
            for heads in (layer.heads for layer in spec.distinct_layers if not layer.delta)
        )
        gemm = backend.gemm_workspace(self.largest_packed, spec.vocab_size * spec.hidden_size)
        own = gemm + attention + (_ALLOCATOR_SLACK if backend.device_type == "cuda" else 0)
        return max(own, self.draft._workspace(positions) if self.draft else 0)


def survey(
    checkpoint: Checkpoint,
    backend: BackendSpec,
    group: Group,
    settings: Settings,
    draft: Draft | None = None,
) -> Footprint:
    """Run the real loader for `group.rank` on torch's meta device. Only headers are read."""
    meta, tally, draft_tally = cast(Backend, MetaBackend(backend)), _Tally(), _Tally()
    if draft:
        model = load_with_draft(checkpoint, draft, meta, group, tally, draft_tally)
    else:
        model = load_model(checkpoint, meta, group, tally)
    footprint = replace(_footprint(model, tally), adapters=reserved_bytes(settings, model))
    if model.draft is None:
        return footprint
    drafts = _footprint(model.draft, draft_tally, borrowed=(model.embedding, model.head))
    return replace(
        footprint,
        other_weights=footprint.other_weights - drafts.other_weights - sum(drafts.layers),
        draft=drafts,
        taps=len(model.draft.taps.layers) if isinstance(model.draft, Head) else 0,
    )


def _footprint(model: Model, tally: "_Tally", borrowed: object = ()) -> Footprint:
    meta = cast(MetaBackend, model.backend)
    own = set(slabs.find(Tensor, model)) - set(slabs.find(Tensor, borrowed))
    return Footprint(
        backend=meta.spec,
        spec=model.spec,
        layers=tuple(tally.layers),
        other_weights=slabs.slab_size(t for t in own if t.is_meta) - sum(tally.layers),
        embedding=tally.embedding_bytes,
        largest_packed=meta.largest_packed,
        unfused_matrices=any(len(each.weights) > 1 for each in model.projections),
        adapters=0,
        expert_sizes=tuple(tally.expert_sizes),
        experts=tally.expert_count,
    )


class _Tally:
    """A placement that only takes notes."""

    def __init__(self) -> None:
        self.layers: list[int] = []
        self.embedding_bytes = 0
        self.expert_sizes: list[int] = []
        self.expert_count = 0

    def layer(self, index: int, layer: Layer) -> Layer:
        self.layers.append(slabs.slab_size(slabs.matrices_of(layer)))
        return layer

    def embedding(self, table: Tensor) -> Tensor:
        self.embedding_bytes = slabs.slab_size([table])
        return table

    def experts(self, count: int, size: int, device: torch.device) -> ExpertStore:
        self.expert_sizes.append(size)
        self.expert_count = count
        return ExpertStore.resident(torch.empty(count, 0, dtype=torch.uint8, device=device))
