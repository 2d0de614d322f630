"""Tensor parallelism, with each rank on a thread of its own and gloo between them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from shard.errors import SettingsError
from shard.layers import Group
from shard.layers.split import length, shares
from shard.models import model_spec
from tests.models.harness import load, logprobs
from tests.models.test_expected import FOLDERS, check_against_expected
from tests.models.toys import FAMILIES, SEQUENCES, Packing, assert_close, make_toy
from tests.support.checkpoints import CHECKPOINTS

WRAPPERS = ["wrappers/gemma3-vision-bf16", "wrappers/mistral3-vision-bf16"]


def on_ranks(size, folder, work, **options):
    """Load every rank's share, and return what `work(model)` gives on each."""
    store = dist.HashStore()

    def join(rank):
        settings = dist.ProcessGroupGloo._Options()
        settings._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        settings._timeout = timedelta(seconds=60)
        return Group(rank, size, dist.ProcessGroupGloo(store, rank, size, settings))

    with ThreadPoolExecutor(size) as threads:
        groups = list(threads.map(join, range(size)))
        # A group's first collective enters it in torch's flight recorder, which threads share and
        # which takes no lock for that. So those start from one thread.
        for barrier in [group.process_group.barrier() for group in groups]:
            barrier.wait()
        models = list(threads.map(lambda group: load(folder, group=group, **options), groups))
        return list(threads.map(work, models))


def check_split(toy, size):
    for result in on_ranks(size, toy.folder, lambda model: logprobs(model, SEQUENCES)):
        assert_close(result, toy.expected())


@pytest.mark.parametrize(
    ("folder", "size"),
    [*((folder, 2) for folder in FOLDERS + WRAPPERS), ("awq-gemm", 4), ("gptq-4bit-actorder", 4)],
)
def test_every_folder_splits(folder, size):
    on_ranks(size, CHECKPOINTS / folder, lambda model: check_against_expected(model, folder))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_splits(tmp_path, family):
    check_split(make_toy(tmp_path, family, Packing()), 2)


@pytest.mark.parametrize(
    ("size", "packing", "settings"),
    [
        (2, Packing(group_size=128), {"intermediate_size": 384}),
        (2, Packing(group_size=-1), {"intermediate_size": 200}),
        (2, Packing(shuffle=1), {}),
        (2, Packing(group_size=-1, shuffle=1), {}),
        (2, Packing(), {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}),
        (4, Packing(), {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1003}),
        (3, None, {"hidden_size": 120, "num_attention_heads": 6, "num_key_value_heads": 1}),
    ],
    ids=[
        "three groups",
        "whole rows",
        "act-order",
        "act-order, whole rows",
        "three KV heads",
        "replicated KV heads",
        "three ranks",
    ],
)
def test_uneven_splits(tmp_path, size, packing, settings):
    check_split(make_toy(tmp_path, "llama", packing, **settings), size)


def test_quantizing_at_load_does_not_depend_on_the_split(tmp_path):
    toy = make_toy(tmp_path, intermediate_size=384)
    whole = logprobs(load(toy.folder, quantize="int4"), SEQUENCES)
    for result in on_ranks(2, toy.folder, lambda m: logprobs(m, SEQUENCES), quantize="int4"):
        assert_close(result, whole)


def test_an_mlp_is_cut_between_groups(tmp_path):
    toy = make_toy(tmp_path, "llama", Packing(group_size=128), intermediate_size=384)
    models = [load(toy.folder, group=Group(rank, 2)) for rank in range(2)]
    assert [model.layers[0].mlp.down.inputs for model in models] == [256, 128]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "working"), [(71, 1, 2, "1, 71."), (4, 2, 3, "1, 2, 4.")]
)
def test_a_refusal_lists_the_rank_counts_that_work(heads, kv_heads, size, working):
    config = LlamaConfig(
        hidden_size=64 * heads, num_attention_heads=heads, num_key_value_heads=kv_heads
    )
    with pytest.raises(SettingsError, match=f"ranks work: {working}$"):
        model_spec(config, Group(0, size))


@given(st.integers(8, 70000), st.integers(1, 8), st.sampled_from([1, 32, 128]))
def test_shares_cover_everything_once(total, ranks, unit):
    spans = shares(total, ranks, unit)
    items = torch.arange(total)
    assert torch.equal(torch.cat([items[span] for span in spans]), items)
    assert all(0 < length(span) <= length(spans[0]) for span in spans)
