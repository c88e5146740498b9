"""Downloads a file from a server that may be slow and may drop the connection."""

import sys
import time
from pathlib import Path

TIMEOUT_SECONDS = 60.0
REPORT_SECONDS = 30.0
TRIES_WITHOUT_PROGRESS = 3


def download(url: str, path: Path) -> None:
    """Downloads `url` to `path`, going on from what any earlier try has left. It raises `OSError` if it gets stuck."""
    import requests  # only now, as importing it slows the start of every replica

    partial = path.with_name(f"{path.name}.partial")
    partial.touch()
    most, failures = partial.stat().st_size, 0
    while not path.exists():
        try:
            _continue(url, partial)
            partial.rename(path)
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError):
            size = partial.stat().st_size
            most, failures = max(most, size), 0 if size > most else failures + 1
            if failures == TRIES_WITHOUT_PROGRESS:
                raise
            time.sleep(failures)


def _continue(url: str, partial: Path) -> None:
    import requests

    headers = {"Range": f"bytes={partial.stat().st_size}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as answer:
        if answer.status_code == requests.codes.range_not_satisfiable:  # it has every byte already
            return
        answer.raise_for_status()
        with partial.open("ab" if answer.status_code == requests.codes.partial_content else "wb", buffering=0) as file:
            length, reported_at = answer.headers.get("Content-Length"), time.monotonic()
            of_all = f" of {(file.tell() + int(length)) / 1e6:.0f}" if length else ""
            for chunk in answer.iter_content(2**14):
                file.write(chunk)
                if time.monotonic() - reported_at > REPORT_SECONDS:
                    print(f"Downloading {url}: {file.tell() / 1e6:.0f}{of_all} MB.", file=sys.stderr, flush=True)
                    reported_at = time.monotonic()
