"""Implements `raydp allreduce`, which runs nccl-tests' benchmark on the replicas and collectives that training uses."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from raydp.cluster.messages import TooLarge
from raydp.cluster.pool import DevicesUnavailable, ReplicaPool, open_pool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.collectives.request import BenchmarkRequest
from raydp.commands.import_logs import StoredRun
from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun
from raydp.core.errors import InputError
from raydp.core.events import RankInfo
from raydp.core.messages import logger
from raydp.core.network import FALLBACK_ADVICE
from raydp.core.resources import ResourceRequest
from raydp.core.secrets import redacted
from raydp.core.settings import Settings
from raydp.driver.interruption import interruptible
from raydp.driver.resolver import fit_to_cluster
from raydp.logs.reading import with_metrics
from raydp.report.plots import curve_files
from raydp.tracking.comparable_runs import save_run
from raydp.tracking.experiments import chosen_experiment
from raydp.tracking.store import Store

Show = Callable[[str], None]
_WIDTHS = (12, 13, 9, 7, 7, *(10, 9, 9, 7) * 2)


def run_allreduce(
    grid: Sequence[Settings], request: BenchmarkRequest, address: str | None, show: Show
) -> list[StoredRun]:
    """Measures and stores a curve for each of `grid` that fits the cluster. `show` gets each line of the table."""
    with interruptible():
        store = Store()
        experiment_id = chosen_experiment(store, "allreduce").experiment_id
        with open_pool(address) as pool:
            fitted = [fit_to_cluster(settings, pool.inventory) for settings in grid]
            problems = [f"--{error.setting}: {error.problem}" for *_, error in fitted if error]
            problems = [text.replace("set share_devices: true", "pass --share-devices") for text in problems]
            if len(problems) == len(fitted):
                raise InputError("\n".join(problems))
            for problem in problems:
                logger.warning(f"Skipped: {problem}")
            runs = (_measure(pool, each, resources, request, show) for each, resources, error in fitted if not error)
            return [(save_run(store, experiment_id, run, curve_files(run)), run) for run in runs]


def _measure(
    pool: ReplicaPool, settings: Settings, resources: ResourceRequest, request: BenchmarkRequest, show: Show
) -> ComparableRun:
    """Runs the benchmark on one group. If the group fails, the run keeps the rows that it had by then."""
    rows, facts, caveats, failure = list[CollectiveResult](), dict[str, str](), dict[str, bool](), None
    try:
        with pool.group(resources, settings.timeout_seconds) as group:
            facts = _facts(settings, group)
            show(_header(request, group.ranks, settings.collective))
            sharing = max(Counter(rank.address for rank in group.ranks).values()), group.sharing
            for event in group.stream(settings.collective, lambda one, peers: one.allreduce(peers, request, *sharing)):
                if isinstance(event, TooLarge):
                    show(f"# {event.bytes} bytes and above are skipped: they do not fit in memory.")
                elif isinstance(event, CollectiveResult):
                    rows.append(event)
                    show(_line(event))
            show(_footer(rows))
            caveats = {"simulated": group.simulated, "contended": pool.is_contended(group)}
            if network := group.network(settings.collective):
                facts["nccl_network"] = network.name
                if network.is_fallback([rank.node_id for rank in group.ranks], settings.env):
                    caveats["socket_fallback"] = True
                    logger.warning(FALLBACK_ADVICE)
    except (GroupError, DevicesUnavailable) as error:
        failure = str(error)
    if wrong := next((row for row in rows if any(timing.wrong for timing in _timings(row))), None):
        failure = f"wrong values at {wrong.bytes:,} bytes"
    run = ComparableRun(
        name=f"{settings.collective} devices={settings.devices}",
        kind="raydp",
        ranks=settings.devices,
        rows=tuple(rows),
        operation="all_reduce",
        facts=facts | {"type": request.type, "redop": request.op},
        caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
        failure=failure or (None if rows else "no size fits in memory"),
    )
    return with_metrics(run)


def _facts(settings: Settings, group: ReplicaGroup) -> dict[str, str]:
    """Returns the hardware, settings and versions to store with the run."""
    return {
        "hardware": ", ".join(sorted({rank.device for rank in group.ranks})),
        "nodes": str(len({rank.node_id for rank in group.ranks})),
        "collective": settings.collective,
        **{f"env.{name}": value for name, value in redacted(settings.env).items()},
        **{f"version.{name}": version for name, version in group.replicas[0].versions.items()},
    }


def _aligned(*columns: object) -> str:
    return "".join(f" {column!s:>{width}}" for column, width in zip(columns, _WIDTHS, strict=True))


def _header(request: BenchmarkRequest, ranks: Sequence[RankInfo], collective: str) -> str:
    """Returns the lines above the table, in the format of nccl-tests."""
    lines = [
        f"# raydp all_reduce_perf over {collective}: minBytes {request.sizes[0]} maxBytes {request.sizes[-1]} "
        f"warmup iters: {request.warmup} iters: {request.iterations} validation: {request.checks}",
        "#",
        "# Using devices",
    ]
    for rank, info in enumerate(ranks):
        index = sum(other.node_id == info.node_id for other in ranks[:rank])
        lines.append(f"#  Rank {rank:>2} on {info.host} device {index:>2} {info.device}")
    names = _aligned("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
    units = _aligned("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)
    return "\n".join([*lines, "#", f"#{'out-of-place':>79}{'in-place':>37}", f"#{names[1:]}", f"#{units[1:].rstrip()}"])


def _line(row: CollectiveResult) -> str:
    """Returns one row of the table. Bandwidths get four decimals, as two would show an Ethernet link as 0.01."""
    columns: list[object] = [row.bytes, row.count, row.type, row.redop, -1]
    for timing in _timings(row):
        columns += [f"{timing.time_us:.1f}", f"{timing.algbw:.4f}", f"{timing.busbw:.4f}"]
        columns.append("N/A" if timing.wrong is None else timing.wrong)
    return _aligned(*columns)


def _timings(row: CollectiveResult) -> list[CollectiveTiming]:
    return [timing for timing in (row.out_of_place, row.in_place) if timing]


def _footer(rows: Sequence[CollectiveResult]) -> str:
    """Returns the lines below the table, with the number of wrong values and the mean bus bandwidth."""
    timings = [timing for row in rows for timing in _timings(row)]
    wrong = sum(timing.wrong or 0 for timing in timings)
    average = statistics.fmean([timing.busbw for timing in timings] or [0])
    return f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}\n# Avg bus bandwidth    : {average:.4f}\n#"
