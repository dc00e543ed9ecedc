"""NCCL serves the peers of a batch in an order of its own, so each peer must be in the matching batch."""

from collections import Counter

import pytest

from ckptjobs.live.schedule import Entry, Schedule, rounds


@pytest.mark.parametrize(("size", "shards"), [(3, 1), (4, 2), (8, 2), (24, 4), (13, 13)])
def test_both_ends_of_a_message_are_in_one_batch_and_no_rank_sends_before_it_has_received(size, shards):
    replicated = [(tuple(range(size)), (((0,), (26,)),))]
    sharded = [(tuple(range(part, size, shards)), (((part,), (1,)),)) for part in range(shards)]
    own = [((rank,), (((rank,), (1,)),)) for rank in range(size)]
    entries = [Entry(f"w{layout}", "float32", (26,), layout) for layout in range(3)]
    sent, received = Counter(), Counter()
    for rank in range(size):
        [only] = rounds(Schedule(entries, [replicated, sharded, own]), rank)
        for message in only.messages:
            hops = message.hops(rank)
            arrivals = [hop for hop in hops if not hop.sends]
            assert len(arrivals) == (1 if rank else 0)
            assert all(arrival.batch < hop.batch for arrival in arrivals for hop in hops if hop.sends)
            sent.update((hop.batch, rank, hop.peer, message.ranks) for hop in hops if hop.sends)
            received.update((hop.batch, hop.peer, rank, message.ranks) for hop in arrivals)
    assert sent == received
    assert {receiver for _, _, receiver, _ in received} == set(range(1, size))
