"""Tells the log which kernel each layer runs on."""

from collections import defaultdict

from loguru import logger
from torch import Tensor

from shard.checkpoint import BLOCK_PREFIX
from shard.kernels.backend import Backend
from shard.kernels.reference import TorchBackend, gemm_name
from shard.kernels.weights import Weight
from shard.layers import Linear
from shard.models.base import Model


def log_kernels(model: Model) -> None:
    """Log a line for each kind of matrix, naming the layers that have it."""
    names: dict[str, list[str]] = defaultdict(list)
    for projection in model.projections:
        for part in projection.parts:
            names[_kind(projection.weight_of(part), model.backend)].append(part.name)
    for name, experts in model.experts.items():
        for matrix, weight in zip(("gate_up_proj", "down_proj"), experts.first_slot, strict=True):
            names[_kind(weight, model.backend, "the W16A16 kernels")].append(f"{name}.{matrix}")
    names[_kind(model.head.weight, model.backend)].append("the output head")
    logger.info("Running {} with the {} backend", type(model).__name__, model.backend.name)
    for kind, layers in names.items():
        logger.info("{}: {}", kind, _summary(layers))
    _log_unfused(model.projections)
    if obstacle := model.spec.graph_obstacle:
        logger.info("This model gets no CUDA graphs, since {}.", obstacle)


def _kind(weight: Weight, backend: Backend, if_dense: str = "cuBLAS or the skinny GEMM") -> str:
    kernel = (
        gemm_name(weight) if isinstance(backend, TorchBackend) else _gpu_kernel(weight, if_dense)
    )
    if isinstance(weight, Tensor):
        return f"Dense, by {kernel}"
    order = "" if weight.input_order is None else " with act-order"
    return f"{weight.format}{order}, by {kernel}"


def _gpu_kernel(weight: Weight, if_dense: str) -> str:
    """Every shape is padded to suit the kernels, so only the bits matter."""
    if isinstance(weight, Tensor):
        return if_dense
    return f"the W{4 if weight.format.bits <= 4 else 8}A16 kernels"


def _summary(names: list[str]) -> str:
    """Shorten full names to the likes of `mlp.gate_proj, mlp.up_proj in layers 0-3, 7`."""
    numbers: dict[str, list[int]] = defaultdict(list)
    outside = []
    for name in dict.fromkeys(names):
        if match := BLOCK_PREFIX.match(name):
            numbers[name[match.end() :]].append(int(match[1]))
        else:
            outside.append(name)
    by_layers: dict[str, list[str]] = defaultdict(list)
    for name, layers in numbers.items():
        by_layers[_ranges(layers)].append(name)
    inside = [f"{', '.join(same)} in layers {layers}" for layers, same in by_layers.items()]
    return "; ".join(inside + outside)


def _ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    spans = zip(firsts, lasts, strict=True)
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def _log_unfused(projections: list[Linear]) -> None:
    if names := [part.name for each in projections if len(each.weights) > 1 for part in each.parts]:
        logger.info(
            "Multiplied in several GEMMs, which is slower, because their bits, groups or act-order "
            "differ: {}",
            _summary(names),
        )
