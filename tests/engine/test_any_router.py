"""A router that does anything legal, and lies about its cache, gets no wrong token and no leak."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shard.kernels.batch import BLOCK_SIZE
from tests.engine.harness import POOL, PROBE, TEXT, assert_greedy, looping_text

BLOCKS = range(1, 200)
MOST_RUNNING = 9

wishes = st.fixed_dictionaries(
    {
        "stem": st.sampled_from([0, 0, 1]),  # prompts with the same stem share their prefixes
        "length": st.sampled_from([1, 7, 16, 17, 32, 40, 48, 75]),
        "new": st.integers(1, 14),
        "claim": st.sampled_from(["nothing", "tree", "tree", "everything"]),
        "chunk": st.none() | st.integers(1, 30),
        "stop": st.sampled_from([(), (), ("e",)]),
    }
)


class AnyRouter(RuleBasedStateMachine):
    """Like TGI's, its prefix tree takes in the blocks of any request, computed or not."""

    def __init__(self, router, prober):
        super().__init__()
        router.reset()
        self.router, self.prober, self.probes = router, prober, []
        self.batches, self.running = {}, {}
        self.users, self.tree = Counter(), {}

    @precondition(lambda self: len(self.running) < MOST_RUNNING)
    @rule(wished=st.lists(wishes, min_size=1, max_size=3), join=st.booleans())
    def admit(self, wished, join):
        requests = [self._allocate(**wish) for wish in wished]
        cached = next(iter(self.batches)) if join and self.batches else None
        members = self.batches.pop(cached, []) + [request.id for request in requests]
        self._settle(members, self.router.prefill(requests[0].id, requests, cached))

    @precondition(lambda self: self.batches)
    @rule(merged=st.integers(1, 3), times=st.integers(1, 4))
    def decode(self, merged, times):
        for _ in range(times):
            ids = list(self.batches)[:merged]
            members = [id for batch_id in ids for id in self.batches.pop(batch_id)]
            self._settle(members, self.router.decode(*ids))

    @precondition(lambda self: self.batches)
    @rule(data=st.data())
    def cancel(self, data):
        batch_id = data.draw(st.sampled_from(sorted(self.batches)))
        members = self.batches.pop(batch_id)
        kept = [id for id in members if data.draw(st.booleans())]
        if kept:
            assert self.router.engine.filter(batch_id, kept).request_ids == kept
            self.batches[batch_id] = kept
        else:
            self.router.engine.clear(batch_id)
        for id in set(members) - set(kept):
            self._release(id)

    @rule()
    def probe_meanwhile(self):
        self.probes.append(self.prober.submit(self.router.engine.probe, PROBE))

    @invariant()
    def blocks_are_counted(self):
        if all(probe.done() for probe in self.probes):
            assert self.router.metric("running_requests") == len(self.running)
            used = self.router.metric("kv_cache_usage_ratio") * POOL / BLOCK_SIZE
            assert used == pytest.approx(len(+self.users))

    def teardown(self):
        while self.batches:
            self.decode(3, 4)
        assert all(probe.result().generations for probe in self.probes)
        self.router.assert_nothing_held()

    def _allocate(self, stem, length, new, claim, chunk, stop):
        prompt, blocks = (looping_text(), TEXT[50:])[stem][:length], []
        while claim != "nothing" and (len(blocks) + 1) * BLOCK_SIZE <= length:
            if (block := self.tree.get(tuple(prompt[: (len(blocks) + 1) * BLOCK_SIZE]))) is None:
                break
            blocks.append(block)
        cache_len = min(length if claim == "everything" else len(blocks) * BLOCK_SIZE, length - 1)
        needed = -(-(length + new - 1 + self.router.settings.speculate) // BLOCK_SIZE)
        free = [block for block in BLOCKS if not self.users[block] and block not in blocks]
        # Recycle from the low end, now and then at the tree's expense.
        spared = set(self.tree.values()) if new % 3 else set()
        fresh = [block for block in free if block not in spared][: needed - len(blocks)]
        self.tree = {key: block for key, block in self.tree.items() if block not in fresh}
        request = self.router.request(
            prompt,
            new,
            blocks=blocks + fresh,
            cache_len=cache_len,
            chunk_len=chunk,
            stopping={"stop_strings": stop},
        )
        self.users.update(request.blocks)
        self.running[request.id] = request
        return request

    def _settle(self, members, reply):
        assert {generation.request_id for generation in reply.generations} <= set(members)
        ended = [each.request_id for each in reply.generations if each.finish]
        left = [id for id in members if id not in ended]
        assert (reply.batch.request_ids if reply.batch else []) == left
        if left:
            self.batches[reply.batch.id] = left
        for id in ended:
            request = self.running[id]
            if not request.stopping.stop_strings:
                assert len(self.router.tokens(request)) == request.stopping.max_new_tokens
            assert self.router.finish_of(request).fault is None
            self._release(id)

    def _release(self, id):
        request = self.running.pop(id)
        if tokens := self.router.tokens(request):
            assert_greedy(request.prompt, tokens)
        self.users.subtract(request.blocks)
        for index in range(len(request.prompt) // BLOCK_SIZE):
            key = tuple(request.prompt[: (index + 1) * BLOCK_SIZE])
            self.tree.setdefault(key, request.blocks[index])


@pytest.mark.parametrize(
    "engine",
    [
        {"overlap": False, "max_batch_size": 16},
        {"overlap": True, "max_batch_size": 16, "speculate": 3},
        {"overlap": True, "max_batch_size": 3, "step_tokens": 24, "speculate": 2},
        {"overlap": True, "max_batch_size": 3, "speculate": 1, "steps_per_call": 4},
    ],
    ids=["plain", "ahead with drafts", "in slices", "several steps a call"],
)
def test_any_router(routers, engine):
    router = routers(**engine)
    budget = settings(max_examples=12, stateful_step_count=25, suppress_health_check=[*HealthCheck])
    with ThreadPoolExecutor(2) as prober:
        run_state_machine_as_test(lambda: AnyRouter(router, prober), settings=budget)
    assert router.metric("prefix_hit_tokens_total") > 0
    assert router.metric("prefix_rejected_tokens_total") > 0
    assert bool(router.metric("accepted_draft_tokens_total")) == ("speculate" in engine)
