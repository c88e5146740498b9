"""Predictions in words, none of which can be taken for a measurement."""

from raydp.analysis.prediction import Forecast
from raydp.report.table import counted, money, significant, table


def forecast_lines(forecast: Forecast) -> list[str]:
    rows = [
        {
            "devices": str(each.devices),
            "predicted samples/s": f"~{significant(each.samples_per_sec)}",
            "range": "–".join(map(significant, each.interval)),
            "efficiency": f"~{each.scaling_efficiency:.2f}",
            "cost a sample": f"~{1 / each.scaling_efficiency:.2f}×",
            "a million samples": f"~{money(each.cost_per_million_samples)}" if each.cost_per_million_samples else "",
            "sec/epoch": f"~{significant(each.sec_per_epoch)}" if each.sec_per_epoch else "",
            "sec to target": f"~{significant(each.time_to_target)}" if each.time_to_target else "",
            "cost to target": f"~{money(each.cost_to_target)}" if each.cost_to_target else "",
        }
        for each in forecast.predictions
    ]
    checks = [
        {
            "devices": str(each.devices),
            "measured samples/s": significant(each.measured),
            "predicted": f"~{significant(each.predicted)}",
            "error": f"{each.error:+.1%}",
        }
        for each in forecast.held_out
    ]
    tested = ["Each measured point, predicted without it:", *table(checks)] if checks else []
    return [
        f"Predicted, not measured. Efficiency and cost are against {counted(forecast.baseline_devices, 'device')}.",
        *table(rows),
        "",
        *(tested or ["No measured point could be left out, so the model's error is unknown."]),
        "",
        "Assumptions:",
        *(f"- {assumption}" for assumption in forecast.assumptions),
    ]
