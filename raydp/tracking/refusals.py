"""Reads the errors of MLflow's client, which has several classes for one answer of a server."""

import re

from mlflow.exceptions import MlflowException

from raydp.core.secrets import without_passwords

FORBIDDEN = 403
TOO_LARGE = 413
# The same request always gets these answers. Credentials and rights can be mended, and MLflow says BAD_REQUEST for
# many a failure of its own database.
_FINAL_STATUSES = (404, 405, TOO_LARGE, 414, 415, 422)
_FINAL_CODES = ("INVALID_PARAMETER_VALUE", "INVALID_STATE")


def http_status(error: Exception) -> int | None:
    """Returns the HTTP status that an error stands for, or None if nothing answered."""
    if isinstance(error, MlflowException):
        # An answer that is not MLflow's own, as from a proxy, has its status only in the message.
        foreign = re.match(r"API request to endpoint \S+ failed with error code (\d+)", error.message)
        return int(foreign[1] if foreign else error.get_http_status_code())
    return getattr(getattr(error, "response", None), "status_code", None)  # artifacts raise the errors of `requests`


def is_final(error: Exception) -> bool:
    """Returns whether sending the same update again would be of no use."""
    return http_status(error) in _FINAL_STATUSES or getattr(error, "error_code", None) in _FINAL_CODES


def summary(error: Exception, length: int = 200) -> str:
    """Returns the first line of an error's text, without passwords and cut to `length`."""
    return without_passwords(str(error).strip().partition("\n")[0])[:length]
