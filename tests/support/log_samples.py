"""Logs in other tools' formats, with made-up figures."""

LAYOUTS = {
    "old": ("size count type redop time algbw busbw error time algbw busbw error", "float sum", "2e-07"),
    "no redop": ("size count type time algbw busbw error time algbw busbw error", "float", "N/A"),
    "new": ("size count type redop root time algbw busbw #wrong time algbw busbw #wrong", "float sum -1", "0"),
    "newer": (
        "size count type redop root cputime algbw busbw #wrong cputime algbw busbw #wrong timestamp",
        "float sum -1",
        "0",
    ),
}


def nccl(layout="new", ranks=4, latency=20.0, algbw=10.0, factor=1.5, sizes=tuple(8 * 8**n for n in range(10))):
    header, middle, wrong = LAYOUTS[layout]
    lines = [
        f"#  Rank {rank} Group 0 Pid 7 on box-{rank // 2} device {rank % 2} [0x07] Made-up GPU" for rank in range(ranks)
    ]
    lines += ["#", f"#  {header}", "box-0:7:7 [0] NCCL INFO 1 2 rings"]
    for size in sizes:
        time = latency + size / algbw / 1000
        timing = f"{time:.2f} {size / time / 1000:.2f} {factor * size / time / 1000:.2f} {wrong}"
        lines.append(
            f"{size:>12} {size // 4} {middle} {timing} {timing}" + " 2031-01-02 03:04:05" * (layout == "newer")
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", ""])


def xla(rates, devices=2, epochs=1, start=86_300):
    def clock(seconds):
        return f"{(start + seconds) // 3600 % 24:02}:{(start + seconds) // 60 % 60:02}:{(start + seconds) % 60:02}"

    lines, now = [], 0
    for epoch in range(1, epochs + 1):
        lines.append(f"Epoch {epoch} train begin {clock(now)}")
        now += 60 * (epoch == 1)
        for index, rate in enumerate(rates):
            for device in range(devices):
                values = f"Loss={5 / (epoch + index):.5f} Rate={rate:.2f} GlobalRate=9.00 Time={clock(now)}"
                lines.append(f"| Training Device=xla:0/{device} Epoch={epoch} Step={10 * index} {values}")
            now += 2
        lines += [f"Epoch {epoch} train end {clock(now)}", f"Epoch {epoch} test end {clock(now + 5)}, Accuracy=75.00"]
        now += 5
    return "\n".join([*lines, ""])


def wav2letter(*epochs):
    fields = "lr: 0.5 | runtime: 01:00:30 | bch(ms): 100.0 | smp(ms): 1.0 | fwd(ms): 50.0 | crit-fwd(ms): 5.0"
    return "".join(
        f"epoch: {epoch} | {fields} | loss: {9 - index}.5 | a/b-WER: 3.0 | thrpt(sec/sec): 70.0\n"
        for index, epoch in enumerate(epochs)
    )


def megatron_line(step, loss, ms=500.0, batch=128):
    return (
        f" [2031-01-02 03:04:05] iteration {step:8d}/   90000 | consumed samples: {step * batch:12d} | elapsed time per"
        f" iteration (ms): {ms:.1f} | learning rate: 3.000000E-04 | global batch size: {batch:5d} | lm loss: {loss:.6E}"
        " | loss scale: 1.0 | grad norm: 0.731 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def megatron(ms=500.0, batch=128, steps=30, ranks=None):
    """A log whose first step takes three times as long as the others."""
    header = f"using world size: {ranks}, data-parallel size: 2, tensor-model-parallel size: 4\n" if ranks else ""
    lines = (megatron_line(step, 10 / step, ms * (3 if step == 1 else 1), batch) for step in range(1, steps + 1))
    return header + "".join(lines)


def torchtitan_line(step, loss, tps=12_345, rank=0):
    return (
        f"[rank{rank}]:[titan] 2031-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: "
        f"{loss:7.4f}  \x1b[33mmemory: 41.00GiB(51.79%)  \x1b[34mtps: {tps:,}  \x1b[36mtflops: 1,318.36  mfu: 31.86%\n"
    )
