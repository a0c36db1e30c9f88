"""Sorts the errors of MLflow and its backends into those that may pass and those that need a fix.

MLflow gives many errors one type and one code, so their text is matched where nothing else differs.
"""

import re
from collections.abc import Iterator

BUSY = 429
_CREDENTIALS = (
    "Give the credentials of a user who may write there, in MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD or in MLFLOW_TRACKING_TOKEN"
)
_FIX_BY_STATUS = {401: _CREDENTIALS, 403: _CREDENTIALS}
# The first that matches counts.
_FIX_BY_TEXT = {
    r"Invalid Host header": (
        "The server does not know itself by this name. Start it with --allowed-hosts HOST:PORT, "
        "written as in this URI"
    ),
    r"No module named 'psycopg'": "Install that library, or write postgresql+psycopg2:// to use psycopg2",
    r"No module named": "Install that library where this command runs",
    r"Unable to locate credentials": "Give this command the bucket's credentials, as in AWS_ACCESS_KEY_ID",
    r"CERTIFICATE_VERIFY_FAILED": "Put the path of the server's CA in MLFLOW_TRACKING_SERVER_CERT_PATH",
    r"not in a valid JSON format": "Something else answers there, such as a login page. Correct the URI",
    r"--artifacts-only": "That server has neither runs nor a registry. Name the tracking server",
    r"out-of-date database schema": "Back the database up, and run `mlflow db upgrade` on it",
    r"authentication failed|no password supplied|pg_hba\.conf|Access denied for user|Login failed for user": (
        "Correct the database's user and password in the URI"
    ),
    r'(database|role) "[^"]*" does not exist|Unknown database': "Create it, or correct the URI",
    r"readonly database|unable to open database file": "Let this user write to the file and its folder",
    r"got unsupported URI|Can't load plugin": "Name a database or a server that MLflow supports",
    r"Databricks credential": "Set DATABRICKS_HOST and DATABRICKS_TOKEN, or name a profile in the URI",
}
_STATUS_IN_TEXT = re.compile(r"(?:error code|too many) (\d{3}) |\b(\d{3}) (?:Client|Server) Error")
_STATUS_BY_CODE = {
    "UNAUTHENTICATED": 401,
    "CUSTOMER_UNAUTHORIZED": 401,
    "PERMISSION_DENIED": 403,
    "ENDPOINT_NOT_FOUND": 404,
    "REQUEST_LIMIT_EXCEEDED": BUSY,
    "RESOURCE_EXHAUSTED": BUSY,
}
_TRANSIENT_STATUSES = (408, BUSY, 500, 502, 503, 504, *range(520, 525))
_TRANSIENT_CODES = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "DEADLINE_EXCEEDED")
# These go by name, since Python, requests, botocore, Azure's SDK and each database driver have their own.
_TRANSIENT_TYPES = {
    "ChunkedEncodingError",
    "ConnectionError",
    "HTTPClientError",
    "InterfaceError",
    "OperationalError",
    "ServiceRequestError",
    "Timeout",
    "TimeoutError",
}


class StoreError(Exception):
    """Carries what is known of an error, also to a process that has not imported MLflow.

    `status` is that of the HTTP answer, if there was one and it is known.
    """

    def __init__(
        self, text: str, error_code: str | None = None, is_transient: bool = False, status: int | None = None
    ) -> None:
        super().__init__(text, error_code, is_transient, status)
        self.error_code, self.is_transient, self.status = error_code, is_transient, status

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def fix(self) -> str | None:
        return _fix_by_text(str(self)) or _FIX_BY_STATUS.get(self.status or 0)

    @property
    def is_about_a_setting(self) -> bool:
        return bool(self.fix) or self.status == 404


def diagnosed(error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    text, code = str(error) or type(error).__name__, getattr(error, "error_code", None)
    status = next(filter(None, map(_status, _with_causes(error))), None)
    if _fix_by_text(text):
        is_transient = False
    elif status:
        is_transient = status in _TRANSIENT_STATUSES
    else:
        types = {kind.__name__ for each in _with_causes(error) for kind in type(each).__mro__}
        is_transient = code in _TRANSIENT_CODES or not types.isdisjoint(_TRANSIENT_TYPES)
    return StoreError(text, code, is_transient, status)


def _fix_by_text(text: str) -> str | None:
    return next((fix for pattern, fix in _FIX_BY_TEXT.items() if re.search(pattern, text)), None)


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # This is botocore's form.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if found := _STATUS_IN_TEXT.search(str(error)):
        return int(found[1] or found[2])
    return getattr(response, "status_code", None) or _STATUS_BY_CODE.get(getattr(error, "error_code", ""))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
