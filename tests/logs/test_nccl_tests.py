"""Logs of nccl-tests, made up in the formats of its source, and real ones from the folder in RAYDP_PUBLIC_LOGS."""

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

from raydp.analysis.network import Network
from raydp.core.comparable import Operation
from raydp.core.errors import InputError
from raydp.logs.nccl_tests import NcclTestsReader
from raydp.logs.reading import read_log
from raydp.logs.text import Line

SIZES = (512, 2**14, 2**20, 2**26, 2**30)
PROGRAMS = {  # redop, root, whether `count` is one rank's share, and busbw / algbw in units of (n - 1) / n
    "all_reduce": ("sum", -1, False, 2),
    "all_gather": ("none", -1, True, 1),
    "reduce_scatter": ("sum", -1, True, 1),
    "alltoall": ("none", -1, True, 1),
    "alltoallv": ("none", -1, True, 1),
    "broadcast": ("none", 0, False, None),
    "reduce": ("sum", 0, False, None),
    "gather": ("none", 0, True, 1),
    "scatter": ("none", 0, True, 1),
    "sendrecv": ("sum", -1, False, None),
    "hypercube": ("", -1, True, None),
}
HEADER = "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong\n"
FOOTER = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 7.5 \n#\n"


def microseconds(size):
    return 30 + size / 40_000


def devices(count, group=lambda rank: 0):
    return "# Using devices\n" + "".join(
        f"#  Rank {rank:2} Group {group(rank):2} Pid 7 on box-{rank // 4} device {rank % 4:2} [0000:07:00] Toy GPU\n"
        for rank in range(count)
    )


def rows(program="all_reduce", ranks=4, checked=True, prefix="", sizes=SIZES):
    redop, root, shared, passes = PROGRAMS[program]
    text = ""
    for size in sizes:
        count = size // 4 // (ranks if shared else 1)
        algbw = (size - 4 * count if program == "hypercube" else size) / microseconds(size) / 1000
        busbw = algbw * passes * (ranks - 1) / ranks if passes else algbw
        timing = f"{prefix}  {microseconds(size):7.1f}  {algbw:6.2f}  {busbw:6.2f}"
        in_place = checked and program not in ("alltoall", "alltoallv", "sendrecv")
        text += f"{prefix}{size:12}  {count:12}     float  {redop:>6}  {root:6}"
        text += f"{timing}  {0 if checked else 'N/A':>6}{timing}  {0 if in_place else 'N/A':>6}\n"
    return text


def log(program="all_reduce", ranks=4, banner=False, checked=True):
    start = f"# Collective test starting: {program}_perf\n" if banner else ""
    return start + devices(ranks) + HEADER + rows(program, ranks, checked) + FOOTER


def oldest(program="all_reduce", header="#", lead=""):
    """Returns a log of four ranks in the layout of 2017, where only allreduce's busbw differs from its algbw."""
    redop, root, shared, _ = PROGRAMS[program]
    middle = {"op": redop} if redop == "sum" else {}
    middle |= {"root": root} if root == 0 else {}
    timings = 1 if program == "broadcast" else 2
    text = "".join(f"#   Rank {rank:2} on      box-0 device {rank:2} [0x07] Toy GPU\n" for rank in range(4))
    if header is not None:
        text += f"{header}  bytes  N  type  {'  '.join(middle)}" + "  time  algbw  busbw  res" * timings + "\n"
    for size in SIZES:
        algbw = size * (0.75 if shared else 1) / microseconds(size) / 1000
        busbw = algbw * (1.5 if program == "all_reduce" else 1)
        text += f"{lead}{size:12}  {size // (16 if shared else 4):12}   float  {'  '.join(map(str, middle.values()))}"
        text += f"  {microseconds(size) / 1000:7.3f}  {algbw:5.2f}  {busbw:5.2f}    2e-07" * timings + "\n"
    return text + " Out of bounds values : 0 OK\n Avg bus bandwidth    : 7.5 \n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log").write_text(text)
        return read_log(tmp_path / "log", **options)[0]

    return read


@pytest.fixture
def only(read):
    def only(text, **options):
        (run,) = read(text, **options)
        return run

    return only


@pytest.mark.parametrize(
    ("group", "ranks", "nodes", "groups"),
    [
        (lambda rank: rank % 8, 2, "2", "8"),
        (lambda rank: rank // 4, 4, "1", "4"),
        (lambda rank: rank | 3, 4, "1", "4"),
        (lambda rank: rank % 3, 6, "4", "3"),
    ],
)
def test_ranks_and_nodes_are_counted_in_the_group_that_prints(only, group, ranks, nodes, groups):
    run = only(devices(16, group) + HEADER + rows(ranks=ranks) + FOOTER, ranks=ranks)
    assert (run.operation, run.ranks, run.facts["nodes"], run.facts["groups"]) == ("all_reduce", ranks, nodes, groups)
    assert Network.measured(run).ranks == ranks


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("program", get_args(Operation))
def test_the_banner_names_the_program(only, program, ranks, checked):
    run = only(log(program, ranks, banner=True, checked=checked))
    assert (run.operation, run.ranks, len(run.rows), run.failure) == (program, ranks, len(SIZES), None)


def test_the_closing_banner_and_a_suffix_name_it_too(only):
    assert only(log("gather") + "# Collective test concluded: gather_perf_mpi\n").operation == "gather"


def test_a_program_that_is_not_known_is_not_guessed(only):
    assert only("# Collective test starting: homemade_perf\n" + log()).operation is None


def test_a_launch_that_printed_no_rows_leaves_nothing_to_the_next(only):
    run = only("# Collective test starting: gather_perf\n" + devices(8) + HEADER + log("scatter", 4, banner=True))
    assert (run.operation, run.ranks, run.facts["nodes"]) == ("scatter", 4, "1")
    assert only(devices(8) + log("broadcast", 4)).ranks == 4


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("program", [program for program in PROGRAMS if program != "alltoallv"])
def test_without_a_banner_the_table_names_the_program_or_nothing(only, program, ranks):
    assert only(log(program, ranks)).operation == (None if program in ("gather", "scatter") else program)
    for text in (log(program, ranks, checked=False), rows(program, ranks), rows(program, ranks, sizes=(512,))):
        assert only(text).operation in (program, None)


def test_an_uneven_alltoall_is_not_taken_for_the_even_one(only):
    assert only(log("alltoallv").replace(f" {2**20} ", f" {2**20 - 32} ")).operation is None


def test_unchecked_sendrecv_differs_from_allreduce_only_beyond_two_ranks(only):
    assert [only(log("sendrecv", ranks, checked=False)).operation for ranks in (2, 8)] == [None, "sendrecv"]


def test_a_command_line_names_the_program_only_if_the_table_agrees(only):
    assert only("$ ./build/scatter_perf -b 8\n" + log("scatter")).operation == "scatter"
    assert only("$ ./build/all_reduce_perf -b 8\n" + log("scatter")).operation is None
    assert only("$ ls\ngather_perf scatter_perf\n" + log("scatter")).operation is None


def test_each_command_line_names_only_the_rows_below_it(read):
    runs = read("".join(f"$ {program}_perf\n{rows(program)}" for program in ("gather", "scatter")))
    assert [run.operation for run in runs] == ["gather", "scatter"]


def test_a_blank_redop_in_the_layout_without_a_root(only):
    text = log("alltoall").replace("none      -1", "").replace("root", "").replace("#wrong", "error")
    run = only(text)
    assert (run.operation, len(run.rows), run.rows[0].redop) == ("alltoall", len(SIZES), None)


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("program", [program for program in PROGRAMS if program != "all_reduce"])
def test_no_other_program_is_taken_for_the_network(only, program, checked):
    with pytest.raises(InputError, match="not an allreduce"):
        Network.measured(only(log(program, 8, checked=checked)))


def test_the_network_must_have_the_ranks_that_its_bandwidths_show(only):
    with pytest.raises(InputError, match="not an allreduce curve of 8 ranks"):
        Network.measured(replace(only(log(ranks=4)), ranks=8))


@pytest.mark.parametrize("after", ["", " .. box-0 pid 7: Test failure common.cu:9\n"])
def test_a_failed_bandwidth_check_fails_its_own_launch(read, after):
    failed, sound = read(log().replace("7.5 ", "7.5 FAILED") + after + log().replace("7.5 ", "7.5 OK"))
    assert "Avg bus bandwidth    : 7.5 FAILED" in failed.failure
    assert (len(failed.rows), sound.failure) == (len(SIZES), None)


def test_the_footer_speaks_for_every_table_of_its_launch(read):
    text = devices(4) + HEADER + rows() + rows().replace("sum", "max") + FOOTER
    assert [(run.ranks, run.notes, run.failure) for run in read(text)] == [(4, (), None)] * 2
    assert all(run.failure for run in read(text.replace("7.5 ", "7.5 FAILED")))


def test_only_a_count_of_wrong_values_fails_a_broken_row(only):
    start = devices(4) + HEADER + rows() + f"{2**31} {2**29} float sum -1"
    assert only(start + " box-0:7:7 [0] NCCL INFO Launch mode\n" + FOOTER).failure is None
    assert "wrong values" in only(start + " 53717 39.98 59.97 12\n").failure


@pytest.mark.parametrize("value", ["nan", "inf", "-3.0", "1e999"])
def test_a_time_that_is_no_measurement_is_skipped(only, value):
    assert len(only(log().replace(" 30.0 ", f" {value} ")).rows) == len(SIZES) - 1


@pytest.mark.parametrize("program", ["all_reduce", "all_gather", "alltoall"])
def test_a_list_of_ranks_that_the_table_contradicts_is_not_stored(only, program):
    run = only(devices(2) + HEADER + rows(program, 16) + FOOTER)
    assert (run.operation, run.ranks, "nodes" in run.facts) == (program, 16, False)
    assert "lists 2 ranks" in run.notes[0]


def test_ranks_that_the_bandwidths_only_bound_are_left_empty(only):
    assert only(devices(2) + HEADER + rows(ranks=1000) + FOOTER).ranks is None


@pytest.mark.parametrize("header", [HEADER, ""])
@pytest.mark.parametrize("prefix", ["[0]", "[0] ", "[1,0]<stdout>:", "0: ", "[default0]:", "box-0:"])
def test_a_prefix_inside_the_rows(only, prefix, header):
    assert only(header + rows(prefix=prefix)).rows == only(log()).rows


@pytest.mark.parametrize("program", PROGRAMS)
def test_rows_without_a_header(only, program):
    assert only(rows(program)).rows == only(log(program)).rows


def test_rows_without_a_header_keep_their_wrong_values(only):
    for program in ("all_reduce", "reduce"):
        assert only(rows(program).replace("  0\n", "  1.04858e+06\n", 1)).failure == "wrong values at 512 bytes"


def test_rows_after_a_footer_are_not_of_the_launch_above(read):
    _, pasted = read(log("broadcast", 8, banner=True) + rows("reduce"))
    assert (pasted.operation, pasted.ranks) == ("reduce", None)


@pytest.mark.parametrize(
    "row",
    [
        "4194304 1048576 float sum -1 20.00 200.0 30.00 0 20.00 200.0 35.00 0 1",
        "4194304 1048576 float sum -1 200.0 31.46 20.97 0 200.0 31.46 20.97 0",
        "4194304 1048576 float sum -1 200.0 20.97 31.46 0 200.0 20.97 31.46",
        "4194304 1048576 float sum -1 0.2 20.97 31.46 0 0.2 20.97 31.46 0",
    ],
)
def test_columns_in_doubt_are_not_read(read, row):
    with pytest.raises(InputError, match="nothing to read"):
        read(row + "\n")


@pytest.mark.parametrize(("header", "lead"), [("#", ""), ("#", "#"), ("", ""), (None, ""), (None, "#")])
@pytest.mark.parametrize("program", ["all_reduce", "all_gather", "reduce_scatter", "reduce", "broadcast"])
def test_the_oldest_layout_is_stored_in_microseconds(only, program, header, lead):
    run = only(oldest(program, header, lead))
    assert (run.operation, run.ranks, run.failure, run.notes) == (program, 4, None, ())
    assert [row.out_of_place.time_us for row in run.rows] == [round(microseconds(size)) for size in SIZES]


@pytest.mark.parametrize(
    "text",
    [
        "[Rank 2] step 10 loss 2.5",
        "# Rank 2 step 10 loss 2.5 on box-0 device 0",
        "# step 10 loss 2.5",
        "[Rank 2] step 10 200 float16 loss 2.5",
        "step 10 loss 2.5 all_reduce_perf 0.9",
        "step 10 loss 2.5 Test failure rate 0.1",
        "step 10 loss 2.5 NCCL version 2.20.5",
    ],
)
def test_a_trainers_line_is_never_claimed(text):
    reader = NcclTestsReader("log")
    for above in ["", *log().splitlines()]:
        reader.read(Line(number=1, source="", text=above))
        assert not reader.read(Line(number=2, source="", text=text))


@pytest.mark.parametrize(
    "text",
    [log(), log("gather", banner=True), oldest(), rows(), rows().replace("float", "int32"), "Test CUDA failure a.cu:1"],
    ids=range(6),
)
def test_nothing_is_lost_before_the_first_cue(only, text):
    lines = text.splitlines()
    assert all(NcclTestsReader.cues)
    first = next(index for index, line in enumerate(lines) if any(cue in line for cue in NcclTestsReader.cues))
    assert only("\n".join([*lines[first:], ""])) == only(text + "\n")


@pytest.mark.skipif("RAYDP_PUBLIC_LOGS" not in os.environ, reason="RAYDP_PUBLIC_LOGS is not set")
@pytest.mark.parametrize(
    ("name", "operation", "ranks", "nodes", "count", "peak"),
    [
        ("8xa100-2nodes-nccl2.21", "all_reduce", 8, "2", 29, 3.36),
        ("8xa100-2nodes-alltoall", "alltoall", 8, "2", 29, 2.90),
        ("16xa100-crashed", None, 16, "2", 0, None),
        ("rccl-8xmi300x", "all_reduce", 8, "1", 31, 315.69),
        ("rccl-algo-columns", "all_reduce", 16, None, 3, 365.33),
        ("prefix-inside-rows", "all_reduce", 24, None, 10, 29.50),
    ],
)
def test_public_logs(name, operation, ranks, nodes, count, peak):
    (run,), _ = read_log(Path(os.environ["RAYDP_PUBLIC_LOGS"], "trainers", "nccl-tests", f"{name}.log"))
    assert (run.operation, run.ranks, run.facts.get("nodes"), len(run.rows)) == (operation, ranks, nodes, count)
    assert (run.metrics.get("peak_busbw"), bool(run.failure)) == (peak, not count)
