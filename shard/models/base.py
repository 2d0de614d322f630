"""What every model is to the rest of the shard."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from shard.errors import CheckpointError
from shard.kernels.batch import Batch
from shard.layers import Embedding, Group, Heads, Loader, OutputHead, split_heads
from shard.layers.rotary import longest_context
from shard.layers.split import length, shares

_LARGEST_USUAL_GROUP = 128


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes. The head counts and the MLP's width are those of one rank."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int  # the largest rank's, when it is cut at groups of 128
    vocab_size: int
    max_positions: int
    # False where transformers' code runs: it keeps more temporaries, at the whole model's widths.
    fused: bool = True

    @classmethod
    def of(cls, config: PreTrainedConfig, group: Group, *, fused: bool) -> "ModelShape":
        heads = heads_of(config, group)
        return cls(
            layers=_size(config, "num_hidden_layers"),
            hidden_size=_size(config, "hidden_size"),
            heads=length(heads.query),
            kv_heads=length(heads.kv),
            head_size=heads.size,
            mlp_width=length(shares(mlp_width(config), group.size, _LARGEST_USUAL_GROUP)[0]),
            vocab_size=_size(config, "vocab_size"),
            max_positions=max(_size(config, "max_position_embeddings"), longest_context(config)),
            fused=fused,
        )


class Model(ABC):
    """One rank's share of a decoder. Every rank must make the same calls in the same order."""

    embedding: Embedding
    head: OutputHead
    fused = True

    def __init__(self, loader: Loader) -> None:
        self.config = loader.checkpoint.config
        self.backend = loader.backend
        self.group = loader.group
        self.shape = ModelShape.of(self.config, loader.group, fused=self.fused)
        self.projections = loader.projections  # of the decoder layers: where adapters attach
        self._load(loader)

    @property
    def graph_safe(self) -> bool:
        """Whether a CUDA graph can capture `forward` and `logits`, if it can the backend's ops."""
        return self.group.capturable

    @abstractmethod
    def _load(self, loader: Loader) -> None:
        """Read the weights."""

    @abstractmethod
    def forward(self, token_ids: Tensor, batch: Batch, outputs: Tensor | None = None) -> Tensor:
        """Return the final hidden states [T, hidden size] for `token_ids` [T].

        With `outputs` [S] int32, return only those of its rows.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [S, vocabulary] float32 for some rows [S, hidden size] of `forward`'s result."""
        return self.head(hidden)

    def limit_context(self, tokens: int) -> None:  # noqa: B027
        """Say that no request will be longer. Keys that were stored before are then stale."""


def heads_of(config: PreTrainedConfig, group: Group) -> Heads:
    """The model's attention heads, split over `group`."""
    count = _size(config, "num_attention_heads")
    kv_count = _size(config, "num_key_value_heads", default=count)
    if count % kv_count:
        raise CheckpointError(
            f"config.json has {count} attention heads, which {kv_count} KV heads do not divide."
        )
    size = _size(config, "head_dim", default=_size(config, "hidden_size") // count)
    return split_heads(count, kv_count, size, group)


def mlp_width(config: PreTrainedConfig) -> int:
    for key in ("intermediate_size", "ffn_dim", "n_inner"):
        if getattr(config, key, None) is not None:
            return _size(config, key)
    return 4 * _size(config, "hidden_size")


def _size(config: PreTrainedConfig, key: str, default: int | None = None) -> int:
    value = getattr(config, key, None)
    value = default if value is None else value
    if not isinstance(value, int) or value < 1:
        raise CheckpointError(
            f"A {config.model_type} model cannot be served with {key} = {value!r} in config.json: "
            "it must be a positive integer."
        )
    return value
