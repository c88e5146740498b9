"""An in-place allreduce between two ranks of one host: shm, Gloo, and Open MPI where it is installed."""

import contextlib
import shutil
import statistics
import subprocess
import tempfile
from functools import partial

from benchmarks.measuring import HERE, in_turns, ratio, row
from benchmarks.sides import THIS_HOST, Side, ray_paused
from raydp.report.table import in_bytes, significant

SIZES = {200: (8, 2**9, 2**15), 20: (2**18, 2**20, 2**22, 2**24, 2**26)}  # by the number of iterations


def ours(side: Side, collective: str) -> list[float]:
    seconds = []
    for count, (first, second, *_, last) in SIZES.items():
        words = f"allreduce -b {first} -e {last} -f {second // first} -n {count} --accelerator cpu --collective"
        seconds += [each["in_place"]["time_us"] / 1e6 for each in side.ask(words=[*words.split(), collective])["rows"]]
    return seconds


def open_mpi(program: str) -> list[float]:
    launcher = ["mpirun", "--allow-run-as-root", "-np", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    launcher += ["-x", "MALLOC_MMAP_MAX_=0", "-x", f"MALLOC_TRIM_THRESHOLD_={2**40}"]  # the allocator that raydp has
    with ray_paused():
        lines = [subprocess.check_output([*launcher, program, *map(str, (n, *sizes))]) for n, sizes in SIZES.items()]
    return list(map(float, b"".join(lines).split()))


def main(repeats: int) -> None:
    with contextlib.closing(Side("benchmarks.warm", [THIS_HOST])) as side, tempfile.TemporaryDirectory() as folder:
        sides = {"shm": partial(ours, side, "shm"), "Gloo": partial(ours, side, "gloo")}
        if shutil.which("mpicc"):
            subprocess.run(["mpicc", "-O2", "-o", f"{folder}/peer", HERE / "peers/allreduce.c"], check=True)
            sides["Open MPI"] = partial(open_mpi, f"{folder}/peer")
        curves = in_turns(sides, repeats)
    peers = list(sides)[1:]
    row("size", *(f"{name}, µs" for name in sides), *(f"shm against {name}" for name in peers))
    row(*["---"] * (len(sides) + len(peers) + 1))
    for index, size in enumerate(size for sizes in SIZES.values() for size in sizes):
        seconds = {name: [curve[index] for curve in curves[name]] for name in sides}
        medians = (significant(statistics.median(each) * 1e6) for each in seconds.values())
        row(in_bytes(size), *medians, *(ratio(seconds[name], seconds["shm"]) for name in peers))
