"""Reads the CSV file of `devices,samples_per_sec` that `raydp predict` accepts in place of a sweep."""

import re
import statistics
from pathlib import Path

from raydp.core.errors import InputError
from raydp.core.text_files import read_small_text
from raydp.logs.csv_format import AMBIGUOUS_NUMBER, Header, find_header, parse_number
from raydp.logs.text import SkipLine
from raydp.logs.vocabulary import in_words

COLUMNS = ("devices", "samples_per_sec")
MAX_BYTES = 2**20
MAX_SPREAD = 1.3  # of the fastest repeat over the slowest


def read_throughputs(path: Path) -> dict[int, float]:
    """Returns the mean throughput at each device count. Every row counts here, so a bad one is an error."""
    header = None
    rates: dict[int, list[float]] = {}
    for number, text in enumerate(read_small_text(path, "a table of throughputs", MAX_BYTES).splitlines(), 1):
        if not text.strip(" \t,;\x1a") or text.startswith(("#", "```")):
            continue
        try:
            if header is None:
                if re.match(r'[\s"]*\d[\d.\s"]*[,;\t|][\s"]*\d', text):
                    raise InputError("no header with the columns devices and samples_per_sec comes before this row.")
                header = find_header(text, _names_both_columns)
                continue
            devices, rate = _read_row(header, text)
        except SkipLine as reason:
            raise InputError(f"{path}:{number}: {reason}. Put each row on one line, and 1,449.5 as 1449.5.") from None
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
        (repeats := rates.setdefault(devices, [])).append(rate)
        if max(repeats) > MAX_SPREAD * min(repeats):
            problem = f"{rate:g} is too far from the other value at {devices} to be a repeat"
            raise InputError(f"{path}:{number}: {problem}. Keep only the rows of one model and one batch setting.")
    if header is None:
        rule = "its header has to name the columns devices and samples_per_sec, once each"
        raise InputError(f"{path}: {rule}. If it is a log, give two or more.")
    if len(rates) < 2:
        raise InputError(f"{path}: a trend needs throughputs at two device counts or more, and this has {len(rates)}.")
    return {devices: statistics.fmean(values) for devices, values in sorted(rates.items())}


def _names_both_columns(names: tuple[str, ...]) -> bool:
    if _indices(names, "run_id") and _indices(names, "caveats"):
        raise InputError("this lists a sweep's trials. Give the sweep's id, or its job's name.")
    return all(len(_indices(names, column)) == 1 for column in COLUMNS)


def _indices(names: tuple[str, ...], column: str) -> list[int]:
    """Returns the positions of the columns with that name, or else of those with the same words."""
    exact = [index for index, name in enumerate(names) if name.lower() == column]
    return exact or [index for index, name in enumerate(names) if in_words(name) == in_words(column)]


def _read_row(header: Header, text: str) -> tuple[int, float]:
    """Returns the device count and the throughput in one row."""
    row = header.row(text, strict=True)
    devices_text, rate_text = (row[_indices(header.names, column)[0]] for column in COLUMNS)
    if header.delimiter == ";" and AMBIGUOUS_NUMBER.fullmatch(rate_text):
        raise InputError(f"{rate_text} may be in thousands. Write {rate_text[:-4]}{rate_text[-3:]} or {rate_text}0.")
    devices = parse_number(devices_text, header.delimiter, whole=True)
    if not (devices and 1 <= devices < 1e7 and devices.is_integer()):
        raise InputError(f"devices {devices_text[:40]!r} is not a whole number from 1.")
    rate = parse_number(rate_text, header.delimiter)
    if not (rate and 1e-9 < rate < 1e15):
        raise InputError(f"samples_per_sec {rate_text[:40]!r} is not a number above 0, such as 1449.5.")
    return int(devices), rate
