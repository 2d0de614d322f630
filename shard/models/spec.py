"""What a model is made of, going by its config: for the loader, the cache and the memory plan."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from transformers import PreTrainedConfig

from shard.errors import CheckpointError, SettingsError
from shard.kernels.batch import CacheLayout, CacheSpec
from shard.kernels.delta import DeltaShape
from shard.layers import Group, Heads, split_heads
from shard.layers.rotary import longest_context
from shard.layers.split import length, share


@dataclass(frozen=True)
class ExpertsSpec:
    """A layer's routed experts. Each rank holds some of them, whole."""

    count: int
    top_k: int
    width: int
    own: slice  # this rank's

    @classmethod
    def of(cls, count: int, top_k: int, width: int, group: Group) -> "ExpertsSpec":
        if top_k > count:
            raise CheckpointError(f"config.json has each token choose {top_k} of {count} experts.")
        if count < group.size:
            raise SettingsError(f"{count} experts cannot be split over {group.size} ranks.")
        return cls(count, top_k, width, share(count, group))


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer. The layers of a model may differ in every field."""

    heads: Heads
    mlp_width: int  # over all ranks; the loader cuts it where the checkpoint's groups end
    window: int | None = None  # a token sees this many positions, its own included
    experts: ExpertsSpec | None = None  # with them, the MLP is the shared expert, and may be 0 wide
    # In place of attention. `heads` then has its value heads as queries, and its key heads as KV.
    delta: DeltaShape | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig, group: Group) -> "LayerSpec":
        """A layer of full attention, with its heads split over `group`."""
        return cls(_heads(config, group), _mlp_width(config))

    @property
    def cache(self) -> CacheSpec:
        if self.delta:
            return CacheSpec(0, 0, None, self.delta.state_values, self.delta.update_values)
        return CacheSpec(length(self.heads.kv), self.heads.size, self.window)

    @property
    def qkv_width(self) -> int:
        """Of one token's queries, keys and values on this rank, with a delta-net's gates."""
        if self.delta:
            return self.delta.channels + self.delta.value_width
        return (length(self.heads.query) + 2 * length(self.heads.kv)) * self.heads.size

    @property
    def whole_width(self) -> int:
        """Roughly the rows, of the hidden size each, that all ranks multiply one token by."""
        routed = self.experts.top_k * self.experts.width if self.experts else 0
        attention = 2 * (self.heads.query_count + self.heads.kv_count) * self.heads.size
        return attention + 3 * (self.mlp_width + routed)


@dataclass(frozen=True)
class ModelSpec:
    """A model, as one rank sees it."""

    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_positions: int
    # False where transformers' code runs: it keeps more temporaries, at the whole model's widths.
    fused: bool
    keeps_every_token: bool = False  # in its cache, even behind a window
    graph_obstacle: str | None = None  # why no CUDA graph can hold the model; loading finds out

    @classmethod
    def of(
        cls, config: PreTrainedConfig, layers: Iterable[LayerSpec], *, fused: bool
    ) -> "ModelSpec":
        return cls(
            layers=tuple(layers),
            hidden_size=size_of(config, "hidden_size"),
            vocab_size=size_of(config, "vocab_size"),
            max_positions=max(size_of(config, "max_position_embeddings"), longest_context(config)),
            fused=fused,
        )

    @cached_property
    def caches(self) -> tuple[CacheSpec, ...]:
        caches = (layer.cache for layer in self.layers)
        return tuple(
            replace(each, window=None) if self.keeps_every_token else each for each in caches
        )

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout.of(self.caches)

    @cached_property
    def products_per_layer(self) -> float:
        """The weights that one token is multiplied by in the mean layer, over all ranks."""
        return self.hidden_size * fmean(layer.whole_width for layer in self.layers)

    @cached_property
    def distinct_layers(self) -> tuple[LayerSpec, ...]:
        layers = self.layers
        return tuple(layer for index, layer in enumerate(layers) if layers.index(layer) == index)


def size_of(config: PreTrainedConfig, key: str, default: int | None = None) -> int:
    """A count or a width in the config."""
    value = getattr(config, key, None)
    value = default if value is None else value
    if not isinstance(value, int) or value < 1:
        raise CheckpointError(
            f"A {config.model_type} model cannot be served with {key} = {value!r} in config.json: "
            "it must be a positive integer."
        )
    return value


def _heads(config: PreTrainedConfig, group: Group) -> Heads:
    count = size_of(config, "num_attention_heads")
    kv_count = size_of(config, "num_key_value_heads", default=count)
    if count % kv_count:
        raise CheckpointError(
            f"config.json has {count} attention heads, which {kv_count} KV heads do not divide."
        )
    size = size_of(config, "head_dim", default=size_of(config, "hidden_size") // count)
    return split_heads(count, kv_count, size, group)


def _mlp_width(config: PreTrainedConfig) -> int:
    for key in ("intermediate_size", "ffn_dim", "n_inner"):
        if getattr(config, key, None) is not None:
            return size_of(config, key)
    return 4 * size_of(config, "hidden_size")
