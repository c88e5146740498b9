"""LeNet's epoch under raydp and under stock DDP, on the same cores, in turns."""

import argparse
import json
import statistics

from measuring import HERE, ratio, run, sweep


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
        seconds = {stock: [], ours: []}
        for turn in range(repeats):
            for side in (stock, ours) if turn % 2 else (ours, stock):
                seconds[side].append(side(replicas))
        print(
            f"{replicas} replicas: stock DDP {statistics.median(seconds[stock]):.1f} s, "
            f"raydp {statistics.median(seconds[ours]):.1f} s, {ratio(seconds[stock], seconds[ours])} as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
