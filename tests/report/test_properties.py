"""What holds for the answer of any sweep. The records are generated, and the same ones on every run."""

import csv
import dataclasses
import io
import itertools
import random
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlflow.entities import Run, RunInfo

from raydp.analysis.findings import Findings
from raydp.core.events import STEP_PARTS
from raydp.driver.result import sweep_outcome
from raydp.report.answer import answer
from raydp.report.spreadsheets import csv_files
from raydp.report.summary import summary
from raydp.report.sweep_tables import configuration_table, trial_table
from tests.support.records import checked, findings, judged_by, timing_run, trial

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=HealthCheck)
RUN = Run(RunInfo("id", "1", "user", "FINISHED", 0, 1, "active"), None)
NUMBER = re.compile(r"(?<![\w.])(\d[\d,]*(?:\.(\d+))?(?:e[-+]\d+)?)(?: (min|h)\b|(%))?")
UNITS = {"": 1, "min": 60, "h": 3600, "%": 0.01}


@st.composite
def sweeps(draw):
    """Grids with holes, divergence, failures, equal scores, timing runs and every kind of verdict."""
    noise = random.Random(draw(st.integers(0, 10**6)))
    counts = draw(st.sampled_from([(1,), (2,), (1, 2), (1, 2, 4), (2, 4, 8)]))
    seeds, batches = draw(st.sampled_from([(0,), (0, 1), (0, 1, 2)])), draw(st.sampled_from([(100,), (50, 100)]))
    collectives = draw(st.sampled_from([("gloo",), ("gloo",), ("gloo", "shm")]))
    verdict = draw(st.sampled_from([None, (), (), ("randomness",), ("batch_norm",), ("batch_loss",), "unchecked"]))
    by_loss, digits, scale = draw(st.integers(0, 4)) == 0, draw(st.sampled_from([1, 4])), 10 ** draw(st.integers(-2, 3))
    records = []
    for devices, batch, collective in itertools.product(counts, batches, collectives):
        seconds = scale * noise.uniform(0.5, 2) / devices ** noise.uniform(0, 1)
        parts = [{part: noise.uniform(0, 9) for part in STEP_PARTS} for _ in range(devices)]
        layout = {"devices": devices, "batch_size": batch, "collective": collective, "args": {"a": 1, "b": 2}}
        if noise.random() < 0.15:
            records.append(timing_run(seconds, **layout))
        for lr, seed in itertools.product((0.1, 0.5), seeds):
            scores = [round(noise.uniform(0.45, 0.95), digits) for _ in range(3)]
            status = noise.choices(["finished", "diverged", "failed", "pruned", None], [25, 1, 1, 1, 3])[0]
            caveats = ("contended",) if noise.random() < 0.05 else ()
            if status or not records:
                own = seconds * noise.uniform(0.8, 1.2)
                each = trial(scores, own, parts, status or "finished", caveats=caveats, lr=lr, seed=seed, **layout)
                records.append(dataclasses.replace(each, chance=0.5, target_weights_step=noise.choice([None, 10, 20])))
    if by_loss:
        records = [judged_by("test_loss", each) for each in records]
    if verdict is not None:
        causes, reason = ((), "it broke") if verdict == "unchecked" else (verdict, None)
        records = [checked(each, *causes, unchecked=reason) for each in records]
    target = draw(st.sampled_from([None, 0.5, 0.8, 0.8, 0.9]))
    objective = draw(st.sampled_from([None, None, "accuracy", "cost_to_target" if target else None]))
    return findings(*records, target=target, objective=objective, price=draw(st.sampled_from([None, 3.0])))


def value(text):
    number, _, unit, percent = NUMBER.search(text).groups("")
    return float(number.replace(",", "")) * UNITS[unit or percent]


def result_of(found):
    return sweep_outcome(found, RUN, "sqlite:///mlflow.db", None, lambda key: key)[0]


@SEEDED
@given(sweeps())
def test_no_row_beats_the_recommendation_in_both_time_and_cost(found):
    table = configuration_table(found)
    if not found.choice:
        assert table.recommended is None
        return
    chosen, score = table.rows[table.recommended], "accuracy" if "accuracy" in table.rows[0] else "loss"
    assert "recommended" in chosen["notes"]
    if found.choice.for_target:
        time, cost = (name for name in chosen if " to " in name)
        rivals = [row for row in table.rows if row[time] and not row[time].startswith("(")]
        assert chosen in rivals
        figures = [(value(row[time]), value(row[cost])) for row in (chosen, *rivals)]
    else:  # a row with a worse score may well be faster and cheaper
        rivals = [row for row in table.rows if row[score] and not row[score].startswith("(")]
        assert chosen in rivals
        sign = 1 if score == "accuracy" else -1
        if not found.choice.recommended.outscored_by:
            assert sign * value(chosen[score]) == max(sign * value(row[score]) for row in rivals)
        exact = found.rows[table.recommended].figures[f"test_{score}"]
        as_good = [row for row, line in zip(found.rows, table.rows, strict=True) if line in rivals]
        as_good = [row for row in as_good if sign * row.figures[f"test_{score}"] >= sign * exact]
        times = [(row.figures["pooled_sec_per_epoch"], int(row.labels["devices"])) for row in as_good]
        times.insert(0, times[as_good.index(found.rows[table.recommended])])
        figures = [(seconds, seconds * devices) for seconds, devices in times]
    (own_time, own_cost), *others = figures
    assert not [(time, cost) for time, cost in others if time < own_time and cost < own_cost]


@SEEDED
@given(sweeps(), st.randoms(use_true_random=False))
def test_the_order_of_trials_and_of_args_changes_nothing(found, order):
    def with_args_reordered(record):
        args = dict(order.sample(list(record.trial.settings.args.items()), 2))
        changed = dataclasses.replace(record.trial.settings, args=args)
        return dataclasses.replace(record, trial=dataclasses.replace(record.trial, settings=changed))

    def lines(found):
        return {name: list(csv.DictReader(io.StringIO(text))) for name, text in csv_files(found, str).items()}

    shuffled = Findings(
        found.info, [with_args_reordered(each) for each in order.sample(found.records, len(found.records))]
    )
    assert summary(shuffled) == summary(found) and lines(shuffled) == lines(found)
    one, other = result_of(shuffled), result_of(found)
    assert (one.recommendation, one.configurations) == (other.recommendation, other.configurations)


def numbers_in(document):
    if isinstance(document, dict | list | tuple):
        return [n for each in (document.values() if isinstance(document, dict) else document) for n in numbers_in(each)]
    return [document] if type(document) in (int, float) else []


@SEEDED
@given(sweeps())
def test_every_number_of_the_answer_is_in_the_tables_the_csv_and_the_json(found):
    rows = [*configuration_table(found).rows, *trial_table(found).rows]
    in_tables = {match[0] for row in rows for text in (*row, *row.values()) for match in NUMBER.finditer(text)}
    fields = (
        field for text in csv_files(found, str).values() for line in csv.reader(io.StringIO(text)) for field in line
    )
    in_csv = [float(field) for field in fields if re.fullmatch(r"[\d.]+(e-\d+)?", field)]
    in_json = numbers_in(dataclasses.asdict(result_of(found)))
    # Settings, such as those of a remedy, are no figures. Nor is a count of the tables' own rows.
    text = re.sub(
        r"\S+=\S+|\d+ trials? gave no result|ran only \d+|reached the target, \S+ \S+", "", " ".join(answer(found))
    )
    for match in NUMBER.finditer(text):
        number, decimals, unit, percent = match.groups("")
        half_a_digit = 0.5001 * UNITS[unit or percent] * 10.0 ** (int(number.partition("e")[2] or 0) - len(decimals))
        assert match[0].rstrip(",") in {each.rstrip(",") for each in in_tables}, match[0]
        for stored in (in_csv, in_json):
            assert any(abs(each - value(match[0])) <= half_a_digit for each in stored), match[0]


@SEEDED
@given(sweeps())
def test_the_first_sentence_has_the_recommended_rows_figures_and_says_if_they_are_pooled(found):
    if not found.choice:
        assert "nothing to recommend" in answer(found)[0]
        return
    table, lead = configuration_table(found), next(each for each in answer(found) if "devices=" in each)
    row, (result,) = (
        table.rows[table.recommended],
        (each for each in result_of(found).configurations if each.recommended),
    )
    assert lead.partition(": ")[2].startswith(f"{result.name}, ") and found.recommended.trial.key in result.run_ids
    if found.choice.for_target:
        time, cost = (row[name] for name in row if " to " in name)
        assert f"in {time.partition(' ±')[0]}, for {cost}" in lead
    else:
        assert f" {row.get('accuracy') or row['loss']}" in lead
    pooled = result.metrics["pooled_trials"] > 1 or (found.choice.for_target and result.metrics["pooled_timings"] > 1)
    assert ("pooled over" in lead, "one trial" in lead) == (pooled, not pooled)
