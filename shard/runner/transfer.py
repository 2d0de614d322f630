"""Copies between the host and the device that never wait for the step in progress."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_STAGING = [*range(2, 19)] * 6  # powers of two, enough of each for the steps in flight


def stage(values: ArrayLike, device: torch.device) -> Tensor:
    """Put integers in host memory that `device` can read while the host carries on.

    Torch recycles pinned buffers, and keeps each one until the copies from it have run.
    """
    host = torch.from_numpy(np.asarray(values, dtype=np.int32))
    return host.pin_memory() if device.type == "cuda" else host


def reserve_staging(device: torch.device) -> None:
    """Fill torch's cache with pinned buffers of the usual sizes: a new one takes a driver call."""
    if device.type == "cuda":
        _ = [torch.empty(2**power, dtype=torch.uint8, pin_memory=True) for power in _STAGING]


class Upload:
    """Several lists of integers, sent in one copy. `parts` has each as an int32 tensor."""

    def __init__(self, parts: Sequence[ArrayLike], device: torch.device) -> None:
        arrays = [np.asarray(part, dtype=np.int32) for part in parts]
        # Each starts on a 16-byte boundary, as Triton compiles a kernel anew for other pointers.
        *starts, size = accumulate((-(-len(array) // 4) * 4 for array in arrays), initial=0)
        self._spans = [slice(at, at + len(array)) for at, array in zip(starts, arrays, strict=True)]
        self._whole = torch.empty(size, dtype=torch.int32, device=device)
        self.overwrite(arrays)
        self.parts = tuple(self._whole[span] for span in self._spans)

    def overwrite(self, parts: Sequence[ArrayLike]) -> None:
        """Send other lists of the same lengths, for the work that is queued from now on."""
        packed = np.zeros(len(self._whole), dtype=np.int32)
        for span, part in zip(self._spans, parts, strict=True):
            packed[span] = part
        self._whole.copy_(stage(packed, self._whole.device), non_blocking=True)


class Download:
    """Copies of some tensors, as they will be once the work queued so far has run."""

    def __init__(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        # A non-blocking copy from a GPU lands in pinned memory.
        self._copies = {
            name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()
        }
        self._arrived = None
        if device.type == "cuda":
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(device))

    @property
    def done(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def wait(self) -> dict[str, Tensor]:
        """Wait for these copies, but not for work that was queued behind them."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
