"""LeNet's epoch under raydp and under stock DDP, on the same cores, in turns."""

import argparse
import json
import statistics
from functools import partial

from benchmarks.measuring import HERE, in_turns, ratio, run, sweep


def stock(replicas: int) -> float:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", replicas, "--master-addr", "127.0.0.1"]
    return json.loads(run(*launcher, HERE / "stock_ddp.py", OMP_NUM_THREADS="1"))[0]


def ours(replicas: int) -> float:
    (trial,) = sweep("lenet", f"devices={replicas}", "batch_size=256", "lr=0.2", "epochs=1")["trials"]
    return trial["metrics"]["sec_per_epoch"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for replicas in (1, 2):
        theirs, own = in_turns(partial(stock, replicas), partial(ours, replicas), repeats)
        print(
            f"{replicas} replicas: stock DDP {statistics.median(theirs):.1f} s, "
            f"raydp {statistics.median(own):.1f} s, {ratio(theirs, own)} as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
