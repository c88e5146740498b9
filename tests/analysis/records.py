from raydp.events import Started
from raydp.records import Evaluation, Seat, Speed, Trial, TrialRecord
from raydp.settings import Settings


def started(samples=1000, steps_per_epoch=10, **changes):
    facts = dict.fromkeys(("batch_norm", "uneven", "channels_last"), False) | {"higher_is_better": True}
    facts |= {"parameters": 10, "gradient_bytes": 40, "data_path": "resident", "threads": 1}
    return Started(samples, 100, steps_per_epoch, 3 * steps_per_epoch, **facts | changes)


def record(seconds=10.0, scores=None, status="finished", caveats=(), device="A", repeats=None, **settings):
    settings = Settings(**settings)
    repeats = repeats or (seconds * 0.99, seconds, seconds * 1.01)
    return TrialRecord(
        Trial(repr((settings, device, caveats)), "name", settings),
        status,
        started=started(),
        seats=(Seat("host", "127.0.0.1", "node", device, 1, 8),) * settings.devices,
        evaluations=(Evaluation(30, scores or {"test_accuracy": 0.5}),),
        speed=Speed(1000 / seconds, seconds, repeats, repeats, 0.1, (), 0, 0.0),
        caveats=caveats,
    )
