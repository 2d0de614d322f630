"""What `--activations` means for a checkpoint on a device."""

import torch
from loguru import logger

from shard.checkpoint.checkpoint import Checkpoint
from shard.checkpoint.matrices import BLOCK_PREFIX
from shard.errors import SettingsError
from shard.kernels import fp8


def choose_fp8_from(flag: str, checkpoint: Checkpoint, device: torch.device) -> int | None:
    """Return `Backend.fp8_from`. Where FP8 cannot apply, `fp8` is refused and `auto` gives None."""
    chosen = flag == "fp8"
    if not (chosen or (flag == "auto" and _was_made_for_fp8(checkpoint))):
        return None
    obstacle = _obstacle_in_files(checkpoint) or _obstacle_in_device(device, chosen)
    if obstacle and chosen:
        raise SettingsError(f"--activations fp8 cannot apply: {obstacle}.")
    if obstacle:
        logger.info("Activations are not quantized: {}.", obstacle)
        return None
    tokens = fp8.FEWEST_TOKENS[device.type]
    if device.type == "cpu":
        logger.warning("On a CPU, --activations fp8 rounds as a GPU would, but is no faster.")
    logger.info(
        "In {}, quantized matrices get FP8 activations. The head never does.", _steps_from(tokens)
    )
    return tokens


def warn_of_small_steps(fp8_from: int | None, prompt_tokens: int) -> None:
    """Only Warmup settles how many tokens of prompts a step takes."""
    if fp8_from and prompt_tokens < fp8_from:
        logger.warning(
            "A step takes {} tokens of prompts, and FP8 activations need {}. Raise "
            "--max-prefill-tokens, or give the shard more memory.",
            prompt_tokens,
            _steps_from(fp8_from),
        )


def _steps_from(tokens: int) -> str:
    if tokens == 1:
        return "every step"
    return f"steps of {tokens} tokens or more (FP8 weights on Hopper: {fp8.PACKED_TOKENS.start})"


def _packed_layers(checkpoint: Checkpoint) -> list[str]:
    return [
        layer
        for layer in checkpoint.layers
        if BLOCK_PREFIX.match(layer) and checkpoint.is_packed(layer)
    ]


def _obstacle_in_files(checkpoint: Checkpoint) -> str | None:
    if not checkpoint.is_quantized:
        return f"{checkpoint.name} is dense, and would need --quantize"
    if not (checkpoint.quantize or _packed_layers(checkpoint)):
        return f"{checkpoint.name} has no quantized matrices in its layers"
    return None


def _was_made_for_fp8(checkpoint: Checkpoint) -> bool:
    """Some settings ask for FP8 activations with 4-bit weights, which only the user may choose."""
    if checkpoint.scheme is None or not checkpoint.scheme.fp8_activations:
        return False
    headers = (checkpoint.headers.get(f"{layer}.weight") for layer in _packed_layers(checkpoint))
    return all(header and header.dtype == torch.float8_e4m3fn for header in headers)


def _obstacle_in_device(device: torch.device, chosen: bool) -> str | None:
    if device.type == "cpu":
        return None if chosen else "a CPU has no FP8 tensor cores"
    # A plan for a card that is not here takes it to have them.
    if torch.cuda.is_available() and torch.cuda.get_device_capability(device) < fp8.OLDEST_CARD:
        card, oldest = torch.cuda.get_device_name(device), ".".join(map(str, fp8.OLDEST_CARD))
        return f"{card} has no FP8 tensor cores, which came with compute capability {oldest}"
    return None
