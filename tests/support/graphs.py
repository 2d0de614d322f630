"""A stand-in for CUDA graphs on any device: capture a function once, and replay its operations."""

from dataclasses import dataclass

import torch

from shard.kernels.recording import Recording, record, tensors_in


@dataclass(frozen=True)
class ReplayedGraph(Recording):
    """Has the `replay` and the `output` of `shard.runner.graphs.Graph`."""

    pool = None

    @torch.inference_mode()
    def replay(self):
        """Run no Python of the function: only its launches, on the memory that they first had."""
        for launch in self.launches:
            fresh = tensors_in(launch.function(*launch.arguments, **launch.options))
            for tensor, values in zip(tensors_in(launch.result), fresh, strict=True):
                if tensor.data_ptr() != values.data_ptr():
                    tensor.copy_(values)


@torch.inference_mode()
def capture(function, whole=()):
    """Raises CaptureError where a capture would fail. `whole` is that of `record`.

    Unlike a real capture, this also runs the function.
    """
    recording = record(function, whole)
    return ReplayedGraph(recording.launches, recording.output)
