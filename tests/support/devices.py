"""The devices and types in which a test may run."""

import pytest

DEVICES = [("cpu", "float32"), ("cuda", "float16"), ("cuda", "bfloat16")]


def marks_for(device):
    return [pytest.mark.gpu] if device == "cuda" else []


def on_each_device(test):
    """Runs a test for each `device` and `dtype`."""
    each = [pytest.param(device, dtype, marks=marks_for(device)) for device, dtype in DEVICES]
    return pytest.mark.parametrize(("device", "dtype"), each)(test)
