"""Copies between the host and the device that never wait for the step in progress."""

from collections.abc import Sequence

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


def upload(parts: Sequence[ArrayLike], device: torch.device) -> tuple[Tensor, ...]:
    """Send several lists of integers in one copy, and return each as an int32 tensor.

    Every part starts on a 16-byte boundary, as Triton compiles a kernel anew for other pointers.
    """
    arrays = [np.asarray(part, dtype=np.int32) for part in parts]
    starts = np.cumsum([0, *(-(-len(array) // 4) * 4 for array in arrays)]).tolist()
    spans = [slice(start, start + len(array)) for start, array in zip(starts, arrays, strict=False)]
    packed = np.zeros(starts[-1], dtype=np.int32)
    for span, array in zip(spans, arrays, strict=True):
        packed[span] = array
    sent = stage(packed, device).to(device, non_blocking=True)
    return tuple(sent[span] for span in spans)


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
