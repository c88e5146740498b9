"""`raydp allreduce`: nccl-tests' measurement, on the replicas and collectives that training uses."""

from collections.abc import Callable, Sequence

from raydp.cluster.messages import TooLarge
from raydp.cluster.pool import DevicesUnavailable, open_pool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.collectives.request import BenchmarkRequest
from raydp.core.comparable import CollectiveResult, ComparableRun
from raydp.core.errors import InputError
from raydp.core.secrets import redacted
from raydp.core.settings import Settings
from raydp.driver.interruption import interruptible
from raydp.driver.resolver import Settler
from raydp.logs.reading import with_metrics
from raydp.report import allreduce_table
from raydp.report.progress import Display
from raydp.tracking.comparable_runs import save_run
from raydp.tracking.store import Store


def run_allreduce(
    grid: Sequence[Settings], request: BenchmarkRequest, address: str | None, show: Callable[[str], None]
) -> list[tuple[str, ComparableRun]]:
    """A run id and a curve for each of `grid` that fits. `show` gets the table's lines as they come."""
    results = []
    with interruptible(), Display(live=False) as display:
        store = Store()
        store.experiment("allreduce")
        with open_pool(address, display.tell) as pool:
            settled = list(map(Settler(pool.inventory).settle, grid))
            problems = [
                "--{}: {}".format(*each.fault).replace("set share_devices: true", "pass --share-devices")
                for each in settled
                if each.fault
            ]
            if len(problems) == len(settled):
                raise InputError("\n".join(problems))
            for problem in problems:
                display.tell(f"Skipped: {problem}")
            for each in (each for each in settled if not each.fault):
                rows: list[CollectiveResult] = []
                facts: dict[str, str] = {}
                caveats: tuple[str, ...] = ()
                failure = None
                try:
                    with pool.team(each.need, each.settings.timeout_seconds) as team:
                        facts = _facts(each.settings, team)
                        _measure(team, each.settings.collective, request, rows, show)
                        marks = {"simulated": team.simulated, "contended": pool.shares_nodes_with_others(team)}
                        caveats = tuple(caveat for caveat, applies in marks.items() if applies)
                except (GroupError, DevicesUnavailable) as error:
                    failure = str(error)
                facts |= {"type": request.type, "redop": request.op}
                run = _observed(each.settings, rows, facts, caveats, failure)
                results.append((save_run(store, "allreduce", run), run))
    return results


def _measure(
    team: ReplicaGroup,
    collective: str,
    request: BenchmarkRequest,
    rows: list[CollectiveResult],
    show: Callable[[str], None],
) -> None:
    show(allreduce_table.header(request, team.seats, collective))
    most_on_a_host = max(sum(other.address == seat.address for other in team.seats) for seat in team.seats)
    for event in team.together(collective, "allreduce", request, most_on_a_host, team.sharing):
        if isinstance(event, TooLarge):
            show(f"# {event.bytes} bytes and above are skipped: they do not fit in memory.")
        elif isinstance(event, CollectiveResult):
            rows.append(event)
            show(allreduce_table.line(event))
    show(allreduce_table.footer(rows))


def _facts(settings: Settings, team: ReplicaGroup) -> dict[str, str]:
    return {
        "hardware": ", ".join(sorted({seat.device for seat in team.seats})),
        "nodes": str(len({seat.node_id for seat in team.seats})),
        "collective": settings.collective,
        **{f"env.{name}": value for name, value in redacted(settings.env).items()},
        **{f"version.{name}": version for name, version in team.members[0].versions.items()},
    }


def _observed(
    settings: Settings,
    rows: list[CollectiveResult],
    facts: dict[str, str],
    caveats: tuple[str, ...],
    failure: str | None,
) -> ComparableRun:
    if wrong := next((row for row in rows if row.out_of_place.wrong or (row.in_place and row.in_place.wrong)), None):
        failure = f"wrong values at {wrong.bytes:,} bytes"
    elif not rows:
        failure = failure or "no size fits in memory"
    name = f"{settings.collective} devices={settings.devices}"
    return with_metrics(
        ComparableRun(
            name,
            "raydp",
            settings.devices,
            rows=tuple(rows),
            operation="all_reduce",
            facts=facts,
            caveats=caveats,
            failure=failure,
        )
    )
