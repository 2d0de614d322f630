"""The requests that are running: what each is granted when it comes, and gives up when it goes."""

from loguru import logger

from shard.adapters import Adapters
from shard.engine.ledger import Lease, Ledger
from shard.engine.placement import blocks_for, borrow, choose_blocks
from shard.engine.seating import Seating
from shard.engine.sequence import Fault, Sequence
from shard.engine.types import Finish
from shard.errors import RequestError
from shard.memory import Limits
from shard.metrics import Metrics
from shard.runner import NO_ADAPTER


class Roster:
    """Every sequence that is admitted must be dismissed, whatever becomes of it."""

    def __init__(
        self, limits: Limits, speculate: int, adapters: Adapters, metrics: Metrics
    ) -> None:
        self.ledger = Ledger(limits.kv_blocks)
        self.seating = Seating(limits.rows)
        self.limits, self.speculate = limits, speculate
        self._adapters, self._metrics = adapters, metrics
        self._running: set[Sequence] = set()
        self._refused: Sequence | None = None  # need not ask again until blocks are released

    def admit(self, newcomers: list[Sequence], companions: list[Sequence], queued: bool) -> None:
        """Let requests join `companions` in a batch. One that cannot be placed is ended.

        One that is short of blocks to borrow waits, and so do all behind it, or it could starve.
        `queued` says that an earlier request is waiting.
        """
        batch = {*newcomers, *companions}
        prompt = hits = rejected = 0
        for sequence in newcomers:
            if sequence.ended:
                continue
            try:
                placed = None if queued else self.place(sequence, batch)
            except Fault as fault:
                sequence.abort(fault)
                continue
            sequence.waiting = queued = placed is None
            if placed is not None:
                cached, claimed = placed
                prompt += len(sequence.prompt)
                hits += cached
                rejected += claimed - cached
        self._metrics.prompt_tokens.inc(prompt)
        self._metrics.prefix_hit_tokens.inc(hits)
        self._metrics.prefix_rejected_tokens.inc(rejected)
        self._publish()

    def admit_waiting(self, batch: list[Sequence]) -> None:
        """Place the waiting requests of a batch, as far as blocks have come free."""
        if not (waiting := [each for each in batch if each.waiting]):
            return
        if waiting[0] is not self._refused:
            self.admit(waiting, batch, queued=False)
        if all(each.waiting for each in batch):  # for a batch that the router may have forgotten
            waiting[0].abort(Fault("blocks", "too few blocks are free for it to borrow"))

    def place(self, sequence: Sequence, batch: set[Sequence]) -> tuple[int, int] | None:
        """Grant a request its blocks, or return None if it must wait for some.

        Returns the tokens found cached, and those claimed to be.
        """
        request, prompt = sequence.request, len(sequence.prompt)
        try:
            adapter = self._adapters.find(request.adapter)
        except RequestError as error:
            raise Fault("adapter", str(error)) from error
        blocks, sequence.slots = choose_blocks(sequence, self.ledger, self.limits, self.speculate)
        given = self.ledger.lease(blocks, sequence.prompt, adapter.fingerprint if adapter else b"")
        if (lease := borrow(given, self.ledger)) is None:
            self._refused = sequence
            return None
        if clashes := self.ledger.clashes(lease):
            self._reclaim(clashes, lease, request.cache_len, batch)

        # The last prompt token is always computed, for its logits.
        claimed = 0 if request.prompt_logprobs else min(request.cache_len, prompt - 1)
        cached = min(claimed, self.ledger.cached_tokens(lease))
        end = prompt if request.chunk_len is None else request.cache_len + request.chunk_len
        sequence.unlaunched = prompt - cached
        sequence.first_chunk = max(min(end, prompt) - cached, 1)
        sequence.lease = lease
        sequence.adapter_slot = adapter.slot if adapter else NO_ADAPTER
        self.ledger.hold(lease)
        self._running.add(sequence)
        return cached, claimed

    def dismiss(self, sequences: list[Sequence]) -> None:
        """Take back their rows and blocks. Steps of theirs that are still queued are ignored."""
        for sequence in sequences:
            sequence.ended = True
            self.seating.vacate(sequence)
            self.ledger.release(sequence.lease)
            sequence.lease = Lease([], [])
            self._running.discard(sequence)
            self._refused = None
        self._publish()

    @property
    def adapter_slots(self) -> set[int]:
        """Those that running requests use."""
        return {sequence.adapter_slot for sequence in self._running if not sequence.ended}

    def lose_adapter(self, slot: int) -> None:
        """End the requests that use an adapter which is about to be unloaded."""
        for sequence in self._running:
            if sequence.adapter_slot == slot:
                sequence.abort(Fault("adapter", "its adapter was offloaded"))

    def report(self, sequence: Sequence, finish: Finish) -> None:
        """Count a request that has ended, and log why if that was a fault."""
        fault = sequence.fault
        self._metrics.finished_requests.labels("fault" if fault else finish.reason.value).inc()
        if fault is not None:
            self._metrics.contained_faults.labels(fault.kind).inc()
            logger.warning("Ended request {} alone: {}", sequence.request.id, fault)

    def _reclaim(
        self, clashes: set[int], lease: Lease, cache_len: int, batch: set[Sequence]
    ) -> None:
        """Settle who keeps blocks that two requests need for different tokens.

        A router that hands them out as empty, while their holder is in some other batch, has
        forgotten that batch. In any other case it is the newcomer that is wrong.
        """
        holders = [each for each in self._running if not clashes.isdisjoint(each.lease.blocks)]
        claimed = lease.blocks[: blocks_for(cache_len)]
        if not batch.isdisjoint(holders) or not clashes.isdisjoint(claimed):
            raise Fault("blocks", f"block {min(clashes)} is in use by another request")
        for holder in holders:
            holder.abort(Fault("blocks", "the router gave its blocks to another request"))
        self.dismiss(holders)

    def _publish(self) -> None:
        self._metrics.running_requests.set(len(self._running))
        self._metrics.kv_cache_usage.set(self.ledger.held / self.ledger.size)
