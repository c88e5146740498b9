"""Turns off the reports that Ray and MLflow send to their makers by default."""

import os

NO_CALLS_HOME = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With usage stats disabled, Ray still reports that they are.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def stop_calls_home() -> None:
    """Turns the reports off, for this process and its children. Call it before Ray or MLflow starts."""
    os.environ.update(NO_CALLS_HOME)
