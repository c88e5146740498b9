import dataclasses

from raydp.analysis.findings import Findings
from raydp.core.equivalence import Verdict
from raydp.core.events import STEP_PARTS, RankInfo, TrialStarted
from raydp.core.records import Evaluation, Speed, SweepInfo, Trial, TrialRecord
from raydp.core.settings import Settings
from raydp.report.files import Origin, report_files


def started(samples=1000, steps_per_epoch=10, **changes):
    facts = dict.fromkeys(("batch_norm", "uneven", "channels_last"), False) | {"higher_is_better": True}
    facts |= {"parameters": 10, "gradient_bytes": 40, "data_feed": "resident", "threads": 1}
    facts |= {"train_samples": samples, "test_samples": 100, "steps_per_epoch": steps_per_epoch}
    facts |= {"metrics": ("test_score", "test_accuracy", "test_loss"), "total_steps": 3 * steps_per_epoch}
    return TrialStarted(**facts | changes)


def record(seconds=10.0, scores=None, status="finished", caveats=(), device="A", repeats=None, **settings):
    settings = Settings(**settings)
    repeats = repeats or (seconds * 0.99, seconds, seconds * 1.01)
    return TrialRecord(
        trial=Trial(key=repr((settings, device, caveats)), name="name", settings=settings),
        status=status,
        started=started(),
        ranks=(RankInfo(host="host", address="127.0.0.1", node_id="node", device=device, threads=1, cores=8),)
        * settings.devices,
        evaluations=(Evaluation(step=30, metrics=scores or {"test_accuracy": 0.5}),),
        speed=Speed(
            samples_per_sec=1000 / seconds,
            sec_per_epoch=seconds,
            epoch_seconds=repeats,
            repeats=repeats,
            warmup_seconds=0.1,
            step_ms=(),
            busiest_rank=0,
            straggler_ms=0.0,
        ),
        caveats=caveats,
    )


def trial(accuracies, seconds=10.0, parts=None, status="finished", **settings):
    """With one evaluation after each epoch of ten steps. `parts` are each rank's milliseconds, by part."""
    plain = record(seconds, status=status, **{"batch_size": 100} | settings)
    evaluations = (
        Evaluation(step=10 * (epoch + 1), metrics={"test_accuracy": value}) for epoch, value in enumerate(accuracies)
    )
    ranks = tuple(dict.fromkeys(STEP_PARTS, 0.0) | rank for rank in parts or ())
    own = [sum(rank.values()) - rank["allreduce"] for rank in ranks] or [0]
    speed = dataclasses.replace(
        plain.speed, step_ms=ranks, busiest_rank=own.index(max(own)), straggler_ms=max(own) - min(own)
    )
    facts = dataclasses.replace(plain.started, test_samples=10_000)
    return dataclasses.replace(
        plain, evaluations=tuple(evaluations), speed=speed, started=facts, wall_seconds=seconds * len(accuracies)
    )


def checked(record, *causes, unchecked=None):
    """Gives a trial on several devices the verdict of a check, as a sweep does."""
    if record.trial.settings.devices == 1:
        return record
    caveats = (*record.caveats, "not_equivalent") if causes else record.caveats
    return dataclasses.replace(record, equivalence=Verdict(causes=causes, unchecked=unchecked), caveats=caveats)


def judged_by(metric, record, **facts):
    """Turns the trial's accuracies into values of another metric."""
    evaluations = (
        Evaluation(step=each.step, metrics={metric: each.metrics["test_accuracy"]}) for each in record.evaluations
    )
    return dataclasses.replace(
        record, evaluations=tuple(evaluations), started=dataclasses.replace(record.started, **facts)
    )


def timing_run(seconds, **settings):
    plain = trial([0.0], seconds, **settings)
    identity = dataclasses.replace(plain.trial, key=f"{plain.trial.key}-timing", timing=True)
    speed = dataclasses.replace(plain.speed, epoch_seconds=())
    return dataclasses.replace(plain, trial=identity, evaluations=(), speed=speed, caveats=("extrapolated",))


def report(found):
    """Returns the report's files as text. Its sweep ran for five minutes, at noon on 1 March 2025."""
    origin = Origin(
        sweep_id="id", started=1740830400, ended=1740830700, link="http://127.0.0.1:5000/#/x", needs_ui=True
    )
    return {name: content.decode() for name, content in report_files(found, origin, lambda key: "run").items()}


def findings(*records, **info):
    """Its axes are the settings in which `records` differ."""
    every = [each.trial.settings.params() for each in records]
    axes = {name: list(dict.fromkeys(each.get(name) for each in every)) for name in every[0]}
    axes = {name: values for name, values in axes.items() if len(values) > 1}
    return Findings(SweepInfo(**{"name": "job", "axes": axes, "command": ("job.yaml",), "ended": True} | info), records)
