import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydp.core.errors import InputError
from raydp.logs import collector, figures, reading
from raydp.logs.reader import Reader
from raydp.logs.throughputs import read_throughputs
from tests.logs.helpers import only, read, seeded
from tests.support import log_samples as samples


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_nccl_layouts(layout):
    run = only(samples.nccl(layout))
    assert (run.ranks, len(run.rows), run.facts["nodes"], run.failure) == (4, 10, "2", None)
    assert run.metrics == pytest.approx({"latency_us": 20.01, "peak_busbw": 15, "fitted_busbw": 15}, rel=0.002)


def test_which_collective():
    assert [only(samples.nccl(factor=factor)).operation for factor in (1.5, 0.75)] == ["all_reduce", "reduce_scatter"]


def test_what_a_log_does_not_state_is_absent_unless_it_is_given():
    text = samples.nccl(ranks=0, sizes=(8, 64, 512))
    assert (only(text).ranks, only(text).metrics.keys(), only(text, ranks=16).ranks) == (None, {"latency_us"}, 16)
    with pytest.raises(InputError, match="shows 4 ranks"):
        read(samples.nccl(), ranks=8)


def test_failed_validation():
    assert "FAILED" in only(samples.nccl("old").replace("0 OK", "3 FAILED")).failure
    assert only(samples.nccl().replace(" 0\n", " 12\n", 1)).failure == "wrong values at 8 bytes"


def test_xla_across_midnight_with_warm_up():
    run = only(samples.xla([1, 40, 90] + [100] * 57))
    assert (run.ranks, len(run.losses), run.curves["test_accuracy"], run.caveats) == (2, 60, {1: 0.75}, ("derived",))
    expected = {
        "samples_per_sec": 200,
        "train_seconds": 180,
        "wall_seconds": 185,
        "warmup_seconds": 66,
        "sec_per_epoch": 120.2,
    }
    assert run.metrics == pytest.approx(expected | {"global_rate_per_device": 9})
    assert only(samples.xla([100] * 20), ranks=8).metrics["samples_per_sec"] == pytest.approx(800)


def test_xla_epochs_are_one_run_and_a_restart_is_another():
    two_epochs, other = read(samples.xla([100] * 5, epochs=2) + samples.xla([50] * 5))[0]
    assert list(two_epochs.losses) == list(range(0, 100, 10)) and two_epochs.metrics["sec_per_epoch"] == 10
    assert other.metrics["samples_per_sec"] == pytest.approx(100)


def test_a_rate_that_is_still_climbing_is_no_throughput():
    assert "samples_per_sec" not in only(samples.xla([3, 100, 200, 260, 290, 310, 320])).metrics


def test_wav2letter():
    (run,), skipped = read(samples.wav2letter(1, 2) + "epoch: 3 | lr: 0.")
    assert (run.losses, run.metrics["sec_per_epoch"], run.metrics["step_ms/forward"]) == ({1: 9.5, 2: 8.5}, 3630, 45)
    assert "line 3" in skipped[0] and "samples_per_sec" not in run.metrics
    assert "sec_per_epoch" not in only(samples.wav2letter(4, 4, 4)).metrics


FORMATS = {
    "words": ("", "step {step} loss {loss} lr 0.1"),
    "pairs": ("", "INFO step={step}/900 val_loss=7.0 train_loss={loss} ok"),
    "nanogpt": ("", "iter {step}: loss {loss}, val loss 7.0"),
    "dict": ("", "{{'loss': {loss}, 'step': {step}}}"),
    "tensor": ("", "LOSS @ {step} tensor({loss}, device='cuda:0')"),
    "csv": ("Step,Loss,val_loss,note\n", "{step},{loss},7,x"),
    "tsv": ("my run\nglobal_step\ttrain/loss\tnote\n", "{step}\t{loss}\tx"),
    "jsonl": ("", '{{"eval_loss": 7, "step": {step}, "loss": {loss}}}'),
}
DISGUISES = {
    "mpirun": lambda line: f"[1,0]<stdout>:{line}",
    "srun": lambda line: f" 3: {line}",
    "torchrun": lambda line: f"[rank0]:{line}",
    "ray": lambda line: f"\x1b[36m(Worker pid=12)\x1b[0m {line}",
    "colour": lambda line: f"\x1b[1;32m{line}\x1b[0m",
    "pasted": lambda line: f"| {line} | |",
    "none": lambda line: line,
}
ENCODINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
losses = st.dictionaries(st.integers(0, 10**6), st.floats(1e-9, 1e6), min_size=1, max_size=20).map(
    lambda each: dict(sorted(each.items()))
)


def written(points, name, number=repr):
    header, line = FORMATS[name]
    return header + "".join(line.format(step=step, loss=number(loss)) + "\n" for step, loss in points.items())


@seeded
@given(losses, st.sampled_from(list(FORMATS)), st.sampled_from(list(DISGUISES)), st.sampled_from(list(ENCODINGS)))
def test_losses_survive_any_disguise(points, name, disguise, encoding):
    text = "".join(DISGUISES[disguise](line) + "\n" for line in written(points, name).splitlines())
    assert only(ENCODINGS[encoding](text)).losses == points


@seeded
@given(
    st.sampled_from([samples.nccl(), samples.xla([9.0] * 12), samples.wav2letter(1, 2)]),
    st.sampled_from(list(DISGUISES)),
    st.sampled_from(list(ENCODINGS)),
)
def test_other_formats_survive_any_disguise(text, disguise, encoding):
    assert only(ENCODINGS[encoding]("".join(DISGUISES[disguise](line) + "\n" for line in text.splitlines()))) == only(
        text
    )


@pytest.mark.parametrize("name", [*FORMATS, "last"])
def test_a_file_cut_anywhere_gives_no_wrong_value(name):
    points = {10: 2.375, 20: 11.625, 30: 12.125}
    text = (
        written(points, name)
        if name in FORMATS
        else "".join(f"step {step} loss {loss}\n" for step, loss in points.items())
    )
    for end in range(text.rindex("\n", 0, -1) + 1, len(text) + 1):
        assert only(text[:end]).losses.items() <= points.items(), text[:end]
    assert only(text[:-1]).losses == points


def test_a_table_cut_anywhere_gives_no_wrong_row():
    text = samples.nccl(sizes=(8, 2**20)).partition("# Out")[0]
    for end in range(text.rindex("\n", 0, -1) + 1, len(text)):
        assert set(only(text[:end]).rows) <= set(only(text).rows)


@seeded
@given(
    st.binary(max_size=300)
    | st.lists(
        st.sampled_from([*samples.nccl().split(" "), *samples.xla([1, 2]).split(" "), "step,loss\n", ",", "nan", '{"'])
    ).map(" ".join)
)
def test_junk_is_read_or_refused_and_never_crashes(content):
    try:
        assert read(content)[0]
    except InputError as error:
        assert "log: " in str(error)


def test_side_by_side_ranks_and_held_out_losses():
    left, right = read("L @ x\nLOSS @ 1 tensor(2.0, device='cuda:0') LOSS @ 1 tensor(3.0, device='xla:1')\n")[0]
    assert (left.losses, right.losses) == ({1: 2}, {1: 3})
    assert only("[rank0]:step 1 loss 1\n[rank0]:step 2 loss 2\n[rank1]:step 1 loss 3\neval step 1 loss 9\n").losses == {
        1: 2,
        2: 2,
    }
    assert [run.losses for run in read("step,gpu_loss,tpu_loss\n2,5,6\n1,3,4\n")[0]] == [{1: 3, 2: 5}, {1: 4, 2: 6}]


def test_numbers_as_spreadsheets_write_them():
    assert only("step;loss\n1;0,5\n2000;1.234,5\n").losses == {1: 0.5, 2000: 1234.5}
    assert only('step,loss\n"1,000","1,234.5"\n').losses == {1000: 1234.5}
    for text in ('step,loss\n1,"1,234"\n', "step;loss\n1.000;2\n"):
        with pytest.raises(InputError, match=r"line 2: .* decimals or thousands"):
            read(text)
    (run,), skipped = read("step 1 loss 2,5\nstep 2 loss 2.5\n")
    assert run.losses == {2: 2.5} and "line 1" in skipped[0]


def test_a_short_first_report_of_wav2letter_is_warm_up_and_the_others_count_by_their_updates():
    def report(epoch, updates, runtime, backward):
        times = f"runtime: {runtime} | bch(ms): {backward + 60} | fwd(ms): 50.0 | bwd(ms): {backward}"
        return f"epoch: {epoch} | nupdates: {updates} | lr: 0.5 | {times} | loss: 9.5 | thrpt(sec/sec): 70.0\n"

    reports = [
        (1, 4, "00:00:12", 2940),
        (2, 3004, "00:09:03", 121),
        (3, 6004, "00:09:03", 121),
        (4, 6754, "00:03:22", 211),
    ]
    run = only("".join(report(*each) for each in reports))
    assert (run.metrics["sec_per_epoch"], run.curves["epoch_seconds"]) == (543, {3004: 543, 6004: 543})
    assert run.metrics["step_ms/backward"] == pytest.approx((6000 * 121 + 750 * 211) / 6750)


def test_a_pattern_takes_grouped_digits_and_needs_no_step():
    run = only("made 193,831 L=2\nmade 1,193,831.5 L=1\n", pattern=r"made (?P<rate>\S+) L=(?P<loss>\S+)")
    assert (run.rates, run.losses, run.axis) == ({1: 193_831, 2: 1_193_831.5}, {1: 2, 2: 1}, "report")
    assert only("e3 L=2\ne4 L=1\n", pattern=r"e(?P<epoch>\d+) L=(?P<loss>\S+)").losses == {3: 2, 4: 1}
    assert only("#1,000 L=2\n", pattern=r"#(?P<step>\S+) L=(?P<loss>\S+)").losses == {1000: 2}
    with pytest.raises(InputError, match=r"not a number.* last matched loss='2,5'"):
        read("L=2,5\n", pattern=r"L=(?P<loss>\S+)")


def test_a_pattern():
    assert only("it 3 L=0.5 r=9\n", pattern=r"it (?P<step>\d+) L=(?P<loss>\S+)").losses == {3: 0.5}
    for pattern, message in (
        ("(", "not a regular"),
        (r"(?P<step>\d)", "needs the group loss, rate"),
        ("(?P<step>x)(?P<loss>y)", "matches no line"),
    ):
        with pytest.raises(InputError, match=message):
            read("1 2\n", pattern=pattern)


@pytest.mark.parametrize("content", [b"", b"hello\n", b"\x1f\x8bnot gzip", b"step,loss\n"])
def test_nothing_to_read(content):
    with pytest.raises(InputError):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tick 1 cost 2.5\ntick 2 cost 2.4\n", "looks for names such as loss.* called tick, cost, and none"),
        ("tick,cost\n1,2.5\n", "columns are tick, cost, and none"),
        ('{"tick": 1, "cost": 2.5}\n', "columns are tick, cost, and none"),
        ("The final loss: 2.5\n", "one loss or metric, with no step or epoch"),
        ("hello\n", "No usable line has a name with a number.* give a --pattern"),
        ("Wall time,Step,Value\n1.5,0,2.5\n", "TensorBoard's export.* Rename it"),
        ('{"version":2,"start_time":"2031-01-02 03:04:05","env":["KEY=sesame"]}', "with -J. Give the table"),
    ],
)
def test_a_refusal_says_what_was_looked_for_and_what_is_there(content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(content)
    assert "sesame" not in str(refusal.value)


def test_cut_gzip_keeps_what_came_before():
    (run,), skipped = read(gzip.compress(written({step: step + 0.5 for step in range(9000)}, "words").encode())[:-3000])
    assert (
        1000 < len(run.losses) < 9000
        and "gzip" in skipped[0]
        and all(loss == step + 0.5 for step, loss in run.losses.items())
    )


def test_long_logs_are_thinned_to_the_same_steps(monkeypatch):
    monkeypatch.setattr(collector, "MAX_STEPS", 2000)
    one, other = (
        only("".join(json.dumps({"step": step, "loss": 1}) + "\n" for step in range(0, 300_000, stride)))
        for stride in (10, 20)
    )
    assert len(one.losses) < 4000 and "one step in" in one.notes[0]
    assert len(one.losses.keys() & other.losses.keys()) > 500


@pytest.mark.parametrize(
    "text",
    [
        "epoch 1 batch 64 step 100 loss 2.5\n",
        "time per step 120 ms | iter 100 | aux loss 0.01 loss 2.5\n10:00:00 INFO Validation: step 100 loss 9.0\n",
        "step,split,loss\n100,train,2.5\n100,val,4.0\n",
        '{"mode": "train", "iter": 100, "loss": 2.5}\n{"mode": "val", "iter": 100, "loss": 4}\n',
        '{"msg": "step 100 loss 2.5"}\n',
        f"step 100 loss 2.5\nstep {'9' * 5000} loss 1\n",
    ],
    ids=range(6),
)
def test_other_numbers_are_not_taken_for_the_step_or_the_loss(text):
    assert only(text).losses == {100: 2.5}


def test_thinning_keeps_restarts_epochs_and_rare_figures(monkeypatch):
    lines = [f"epoch {epoch} step {step} loss {epoch}.5\n" for epoch in range(3) for step in range(1, 9001)]
    lines.insert(20_000, "val loss 7.5\n")
    rows = [f"{step},{'' if step % 5000 else 3.5},{step}.5\n" for step in range(30_000)]
    logs = "".join(lines) * 2, "step,train_loss_epoch,train_loss_step\n" + "".join(rows)
    whole = [run for log in logs for run in read(log)[0]]
    monkeypatch.setattr(collector, "MAX_STEPS", 2000)
    for thinned, run in zip((run for log in logs for run in read(log)[0]), whole, strict=True):
        assert 500 < len(thinned.losses) < len(run.losses) / 2 and thinned.losses.items() <= run.losses.items()
        assert (thinned.curves, thinned.epoch_starts) == (run.curves, run.epoch_starts) and run.curves


def test_a_run_of_nccl_tests_that_crashed():
    table = samples.nccl().partition("# Out")[0]
    assert "no footer" in only(table).notes[0]
    assert only(table + "mpirun noticed that rank 3 exited on signal 11\n").failure
    assert only("box-0: Test NCCL failure common.cu:1 'internal error'\n").failure


class ToyReader(Reader):
    kind = "toy"

    def read(self, line):
        step, found, loss = line.text.partition(" => ")
        if found:
            self.collector.add(int(step), {figures.LOSS: float(loss)}, source=line.source)
        return bool(found)


def test_a_new_format_is_one_reader_and_one_line(monkeypatch):
    log = gzip.compress(b"[rank0]:1 => 2\n[rank1]:1 => 4\nhello\n[rank0]:2 => 1\n[rank0]:1 => 9\n")
    with pytest.raises(InputError, match="nothing to read"):
        read(log)
    monkeypatch.setattr(reading, "READERS", [ToyReader, *reading.READERS])
    runs, skipped = read(log)
    assert [(run.kind, run.losses) for run in runs] == [("toy", {1: 3, 2: 1}), ("toy", {1: 9})]
    assert skipped == ["Skipped line 3: no measurement."]
    with pytest.raises(InputError, match="raydp knows toy, "):
        read("hello\n")


def test_a_line_longer_than_any_buffer_is_skipped_whole():
    (run,), skipped = read(f"step 1 loss 2\r\n{'x' * 500_000} step 2 loss 9\r\nstep 3 loss 1\r\n")
    assert run.losses == {1: 2, 3: 1} and skipped == ["Skipped line 2: over 65,536 characters long."]


@pytest.mark.parametrize(
    "text",
    [
        "My benchmark\nDevices;Samples Per Sec\n1;1\xa0449,5\n2;2\u202f800\n",
        '```csv\nsamplesPerSec,devices,\n"1,449.5",1,\n2800,2,\n```\n',
    ],
    ids=["spreadsheet", "markdown"],
)
def test_throughputs_as_people_save_them(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert read_throughputs(tmp_path / "a.csv") == {1: 1449.5, 2: 2800}


@pytest.mark.parametrize("row", ["1;1.449", "1;1,449"])
def test_a_throughput_that_may_be_in_thousands_is_refused(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"devices;samples_per_sec\n{row}\n2;2800\n")
    with pytest.raises(InputError, match=r"a.csv:2: .* Write 1449 or"):
        read_throughputs(tmp_path / "a.csv")


def test_nul_padding_at_the_end_of_lines():
    assert only(samples.nccl().replace("\n", "\0\n")) == only(samples.nccl())


@pytest.mark.parametrize(
    "rows",
    [
        'devices,samples_per_sec\n"1","1000"\n"2","1900"\n"4","36',
        'devices,samples_per_sec\n1,"100"5\n2,1900\n',
        "devices,samples_per_sec\n1,1,449.5\n2,1900\n",
        "1,1000\ndevices,samples_per_sec\n2,1900\n4,3600\n",
    ],
    ids=["cut off", "stray quote", "too many values", "row above the header"],
)
def test_a_damaged_table_of_throughputs_is_refused(tmp_path, rows):
    (tmp_path / "a.csv").write_text(rows)
    with pytest.raises(InputError, match=r"a.csv:\d: "):
        read_throughputs(tmp_path / "a.csv")


@pytest.mark.parametrize("header", ["devices,samples_per_sec,", "DeVices,samples_per_sec,#devices"])
def test_other_columns_beside_throughputs_are_ignored(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n1,1000,\n2,1900,8\n")
    assert read_throughputs(tmp_path / "a.csv") == {1: 1000, 2: 1900}


@pytest.mark.parametrize(
    "text",
    [
        "step\t 0 \tloss\t 2.5\nstep\t 1 \tloss\t 2.4\n",
        "step,loss\n0,2.5\nbest, step, 0, loss, 2.5\n1,2.4\n",
        'step\trun\tloss\n0\t "a\t2.5\n1\t "a\t2.4\n',
    ],
    ids=["printed with tabs", "a remark among rows", "a quote in a cell"],
)
def test_lines_that_resemble_a_header_or_a_quoted_cell_lose_no_step(text):
    assert only(text).losses == {0: 2.5, 1: 2.4}
