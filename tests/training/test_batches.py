from hypothesis import given, settings
from hypothesis import strategies as st

from raydp.training.batches import BatchSampler, sample_order

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
cuts = given(st.integers(1, 300), st.integers(1, 70), st.none() | st.integers(1, 20), st.integers(1, 9))


def ranks(samples, batch, micro, size):
    return [
        BatchSampler(samples=samples, batch_size=batch, micro_batch=micro, rank=rank, size=size) for rank in range(size)
    ]


@seeded
@cuts
def test_an_epoch_takes_each_sample_once_in_order(samples, batch, micro, size):
    group = ranks(samples, batch, micro, size)
    steps = [
        [place for each in group for positions in each.local_batch(step).micro_batches for place in positions]
        for step in range(group[0].steps_per_epoch)
    ]
    assert [place for step in steps for place in step] == list(range(samples))
    assert all(len(step) == batch for step in steps[:-1])


@seeded
@cuts
def test_local_batches_differ_by_one_sample_or_one_micro_batch(samples, batch, micro, size):
    local_batches = [each.local_batch(0).micro_batches for each in ranks(samples, batch, micro, size)]
    loads = [len(micro_batches) if micro else sum(map(len, micro_batches)) for micro_batches in local_batches]
    assert loads == sorted(loads, reverse=True) and loads[0] - loads[-1] <= 1
    assert all(positions for micro_batches in local_batches for positions in micro_batches)
    assert ranks(samples, batch, micro, size)[0].uneven == (
        len({sum(map(len, micro_batches)) for micro_batches in local_batches}) > 1
    )


@seeded
@cuts
def test_micro_batches_do_not_depend_on_the_device_count(samples, batch, micro, size):
    (alone,) = ranks(samples, batch, micro or 1, 1)
    for step in (0, alone.steps_per_epoch - 1, alone.steps_per_epoch):
        micro_batches = [
            positions
            for each in ranks(samples, batch, micro or 1, size)
            for positions in each.local_batch(step).micro_batches
        ]
        assert micro_batches == list(alone.local_batch(step).micro_batches)


@seeded
@cuts
def test_evaluation_takes_each_sample_once(samples, batch, micro, size):
    micro_batches = [
        positions for each in ranks(10, batch, micro, size) for positions in each.evaluation_batches(samples)
    ]
    assert [place for positions in micro_batches for place in positions] == list(range(samples))


def test_order_depends_on_seed_and_epoch():
    orders = [tuple(sample_order(50, seed, epoch).tolist()) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(orders)) == 4 and all(sorted(order) == list(range(50)) for order in orders)
