"""What `raydp doctor` found."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    where: str
    check: str
    found: str
    fix: str | None = None  # None if all is well; empty if `found` says what to do

    def as_json(self) -> dict[str, object]:
        return vars(self) | {"ok": self.fix is None, "fix": self.fix or None}


def checkup_lines(findings: Sequence[Diagnosis]) -> list[str]:
    lines = []
    for where in dict.fromkeys(finding.where for finding in findings):
        lines.append(where)
        for each in (finding for finding in findings if finding.where == where):
            lines.append(f"  {'ok ' if each.fix is None else 'FIX'} {each.check}: {each.found}")
            lines += [f"      {each.fix}"] if each.fix else []
    faults = sum(finding.fix is not None for finding in findings)
    return [*lines, f"{faults} thing{'s' * (faults > 1)} to fix." if faults else "The cluster is fit."]
