"""A CSV of `devices,samples_per_sec`."""

import csv
import re
import statistics
from collections import defaultdict
from pathlib import Path

from raydp.core.errors import InputError
from raydp.core.text_files import read_small_text

MAX_BYTES = 2**20
MAX_SPREAD = 1.3
COLUMNS = ("devices", "samples_per_sec")


def read_throughputs(path: Path) -> dict[int, float]:
    """By device count. Rows with the same count are repeats."""
    content = read_small_text(path, "a table of throughputs", MAX_BYTES)
    lines = [(number, text) for number, text in enumerate(content.splitlines(), 1) if text.strip(" \t,;\x1a")]
    lines = [(number, text) for number, text in lines if not text.startswith(("#", "sep="))]
    delimiter = max(",;\t", key=lines[0][1].count) if lines else ","
    rows = [(number, _cells(text, delimiter, f"{path}:{number}")) for number, text in lines]
    header = [name.lower() for name in rows[0][1]] if rows else []
    if any(header.count(name) != 1 for name in COLUMNS):
        raise InputError(f"{path}: its first line has to name the columns devices and samples_per_sec, once each.")
    if {"run_id", "caveats"} <= set(header):
        raise InputError(f"{path}: this lists a sweep's trials. Give the sweep's id, or its job's name.")
    rates: dict[int, list[float]] = defaultdict(list)
    for number, cells in rows[1:]:
        if len(cells) != len(header):
            raise InputError(
                f"{path}:{number}: {len(cells)} values under {len(header)} columns. Write 1449.5, not 1,449.5."
            )
        devices, rate = (cells[header.index(name)] for name in COLUMNS)
        if not re.fullmatch(r"[1-9]\d{0,6}(\.0)?", devices, re.ASCII):
            raise InputError(f"{path}:{number}: devices {devices[:40]!r} is not a whole number from 1.")
        if not (re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", rate, re.ASCII) and 1e-9 < float(rate) < 1e15):
            raise InputError(f"{path}:{number}: samples_per_sec {rate[:40]!r} is not a number above 0, such as 1449.5.")
        if delimiter == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", rate):
            raise InputError(f"{path}:{number}: {rate} may be in thousands. Write {rate.replace('.', '')} or {rate}0.")
        (repeats := rates[int(float(devices))]).append(float(rate))
        if max(repeats) > MAX_SPREAD * min(repeats):
            raise InputError(f"{path}:{number}: {rate} is too far from the other figure at {devices} to be a repeat.")
    if len(rates) < 2:
        raise InputError(f"{path}: a trend needs figures at two device counts or more, and this has {len(rates)}.")
    return {devices: statistics.fmean(values) for devices, values in sorted(rates.items())}


def _cells(text: str, delimiter: str, place: str) -> list[str]:
    try:
        return [
            cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
        ]
    except csv.Error as error:
        raise InputError(f"{place}: not valid CSV: {error}.") from None
