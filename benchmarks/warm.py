"""The `raydp` command, with Ray and the replicas kept from one call to the next."""

import contextlib
import json
import os
import sys
import tempfile

from benchmarks.sides import serve
from raydp.cli import app
from raydp.cluster.pool import open_pool
from tests.support.warm_pool import WarmPool, commands_on


def answer(words: list[str]) -> object:
    before = [os.dup(1), os.dup(2)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as messages:
        os.dup2(out.fileno(), 1)
        os.dup2(messages.fileno(), 2)
        try:
            status = app([*words, "--json"], standalone_mode=False)
        finally:
            for number, descriptor in enumerate(before, 1):
                os.dup2(descriptor, number)
                os.close(descriptor)
        if status:
            messages.seek(0)
            sys.exit(messages.read())
        out.seek(0)
        printed = out.read()  # with Ray still connected, its messages may be in there too
        return json.JSONDecoder().raw_decode(printed, printed.index("{\n"))[0]


if __name__ == "__main__":
    os.environ["MLFLOW_TRACKING_URI"] = ""
    with contextlib.ExitStack() as stack:
        inventory = stack.enter_context(open_pool(os.environ.get("CLUSTER", "local"))).inventory
        stack.enter_context(commands_on(WarmPool(inventory)))
        serve(answer)
