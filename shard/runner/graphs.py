"""CUDA graphs of steps, which cost the host one call instead of hundreds."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import ArrayLike

from shard.runner.transfer import Upload
from shard.sizes import round_up

Key = TypeVar("Key", bound=Hashable)
Output = TypeVar("Output")

# Padding costs little: it attends to nothing, and the matrix products work in tiles anyway.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_STRIDE = 64
_WAITED = "called a synchronizing CUDA operation"  # as torch words it


def padded_size(requests: int) -> int:
    """What a decode step of so many is padded to, unless a limit is in the way."""
    return next((size for size in _SIZES if size >= requests), round_up(requests, _STRIDE))


def bucket_sizes(largest: int) -> list[int]:
    """The batch sizes that decode steps are padded to, in ascending order."""
    sizes = (*_SIZES, *range(_SIZES[-1] + _STRIDE, largest, _STRIDE))
    return [*(size for size in sizes if size < largest), largest]


@dataclass(frozen=True)
class Graph(Generic[Output]):
    """`replay` overwrites `output`, and so may any other graph that was captured with this one."""

    replay: Callable[[], None]
    output: Output
    pool: Any = None  # torch's handle of their memory


def find_wait(function: Callable[[], object]) -> str | None:
    """Return the file and line at which a second run of `function` waits for the GPU, if it does.

    A capture would fail there, and a failed capture is not safe to carry on from.
    """
    function()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = (each for each in caught if _WAITED in str(each.message))
    return next((f"{each.filename}:{each.lineno}" for each in waits), None)


def prepare_graphs(
    function: Callable[[Key], Output], keys: Iterable[Key], *, capture: bool, pool: Any = None
) -> dict[Key, Graph[Output]]:
    """Capture `function(key)` for each key, or else just run it once and return no graphs.

    The function must take its inputs from tensors that never move. The graphs share one memory
    pool, a new one or `pool`: give the largest key first, so that the others fit in what it
    leaves.
    """
    graphs: dict[Key, Graph[Output]] = {}
    if not capture:
        for key in keys:
            function(key)
        return graphs
    pool = pool or torch.cuda.graph_pool_handle()
    for key in keys:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        capturing = torch.cuda.graph(graph, pool, capture_error_mode="thread_local")
        # A first run compiles kernels and gives cuBLAS its workspace for that stream, which a
        # capture may not do. Torch's own capture stream is used since workspaces stay.
        torch.cuda.synchronize()
        with torch.cuda.stream(capturing.capture_stream):
            function(key)
        with capturing:
            output = function(key)
        graph.replay()  # the first launch uploads the graph, and is slow
        graphs[key] = Graph(graph.replay, output, pool)
    return graphs


class PaddedPasses(Generic[Key, Output]):
    """A pass over lists of integers, in some fixed sizes whose inputs never move."""

    def __init__(self, function: Callable[..., Output], device: torch.device) -> None:
        """`function` takes a size's key, and then each list as a tensor."""
        self._function, self._device = function, device
        self._inputs: dict[Key, Upload] = {}
        self._graphs: dict[Key, Graph[Output]] = {}

    @property
    def pool(self) -> Any:
        """That of its graphs, if it has any."""
        return next((graph.pool for graph in self._graphs.values()), None)

    def prepare(
        self, paddings: Mapping[Key, Sequence[ArrayLike]], *, capture: bool, pool: Any = None
    ) -> int:
        """Capture, or just run, each size on its padding. The smallest comes first."""
        self._inputs = {key: Upload(parts, self._device) for key, parts in paddings.items()}
        keys = reversed(self._inputs)
        self._graphs = prepare_graphs(self._run_in_place, keys, capture=capture, pool=pool)
        return len(self._inputs)

    def smallest(self, fits: Callable[[Key], bool]) -> Key | None:
        return next(filter(fits, self._inputs), None)

    def run(self, key: Key, parts: Sequence[ArrayLike]) -> Output:
        """For lists that have been padded to that size."""
        self._inputs[key].overwrite(parts)
        if (graph := self._graphs.get(key)) is None:
            return self._run_in_place(key)
        graph.replay()
        return graph.output

    def _run_in_place(self, key: Key) -> Output:
        return self._function(key, *self._inputs[key].parts)
