"""Shared prefixes and KV in host memory, through the socket."""

import pytest

from tests.rpc.test_nibble import Stream, request
from tests.support.devices import on_each_device
from tests.support.routers import BLOCK
from tests.support.shards import local_shard

pytestmark = pytest.mark.slow


@on_each_device
def test_a_crowd_reads_its_prefix_once(cases, eager_to_share, device, dtype):
    case = cases[-1]
    with local_shard(device=device, dtype=dtype) as shard, Stream(shard) as stream:
        stream.run(*(request(n, case) for n in range(12)))
        for n in range(12):
            stream.check(n, case, dtype)
        assert shard.metric("shard_cascade_steps_total") > 0


@on_each_device
def test_an_evicted_prompt_comes_back_from_the_host(cases, device, dtype):
    case, sizes = cases[-1], {"max_kv_tokens": 288, "host_kv": 2**22}
    with local_shard(device=device, dtype=dtype, **sizes) as shard, Stream(shard) as stream:
        for n, salt in enumerate("abcda"):
            stream.run(request(n, case, cache_salt=salt))
            stream.check(n, case, dtype)
        whole_blocks = (len(case["prompt_ids"]) - 1) // BLOCK
        assert shard.metric("shard_host_kv_hit_tokens_total") == whole_blocks * BLOCK
