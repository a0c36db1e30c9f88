"""Which errors of MLflow's backends are tried again. The tests with a server cover those of HTTP."""

import pickle
import sqlite3

import pytest
from botocore import exceptions as boto
from mlflow.exceptions import MlflowException, RestException
from mlflow.protos.databricks_pb2 import TEMPORARILY_UNAVAILABLE

from orchestrator.tracking.failures.causes import diagnosed

DOWNLOAD = "The following failures occurred while downloading one or more artifacts: "


def of_s3(status):
    return boto.ClientError({"ResponseMetadata": {"HTTPStatusCode": status}}, "PutObject")


def of_sqlite(text):
    return MlflowException(sqlite3.OperationalError(text), TEMPORARILY_UNAVAILABLE)


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (of_sqlite("database is locked"), True),
        (of_sqlite("attempt to write a readonly database"), False),
        (of_s3(503), True),
        (of_s3(403), False),
        (boto.EndpointConnectionError(endpoint_url="x"), True),
        (boto.NoCredentialsError(), False),
        (RestException({"error_code": "REQUEST_LIMIT_EXCEEDED"}), True),
        (RestException({"error_code": "INVALID_PARAMETER_VALUE"}), False),
        (MlflowException(f"{DOWNLOAD}('Connection broken: IncompleteRead(9 bytes read)')"), True),
        (MlflowException(f"{DOWNLOAD}404 Client Error: Not Found for url"), False),
        (MlflowException("API request failed with exception [SSL: CERTIFICATE_VERIFY_FAILED]"), False),
        (PermissionError(13, "Permission denied"), False),
    ],
)
def test_an_error_is_sorted_and_stays_so_in_another_process(error, is_transient):
    assert pickle.loads(pickle.dumps(diagnosed(error))).is_transient == is_transient
