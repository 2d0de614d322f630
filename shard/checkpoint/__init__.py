"""Finds a model's files and reads every supported format into the same QuantizedWeight."""

from shard.checkpoint.checkpoint import Checkpoint
from shard.checkpoint.config import OWN_MODEL
from shard.checkpoint.experts import read_together
from shard.checkpoint.files import ModelFiles
from shard.checkpoint.locate import find_model
from shard.checkpoint.matrices import (
    BLOCK_PREFIX,
    Matrix,
    MatrixInfo,
    as_dense,
    can_fuse,
    concatenate,
    fusable_runs,
    interleave,
    take_rows,
)
from shard.checkpoint.opening import download_weights, open_checkpoint, open_files
from shard.checkpoint.tensors import TensorError
from shard.checkpoint.tokenizer import load_tokenizer

__all__ = [
    "BLOCK_PREFIX",
    "OWN_MODEL",
    "Checkpoint",
    "Matrix",
    "MatrixInfo",
    "ModelFiles",
    "TensorError",
    "as_dense",
    "can_fuse",
    "concatenate",
    "download_weights",
    "find_model",
    "fusable_runs",
    "interleave",
    "load_tokenizer",
    "open_checkpoint",
    "open_files",
    "read_together",
    "take_rows",
]
