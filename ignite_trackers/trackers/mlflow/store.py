"""What is asked of MLflow's store without the client, whose own calls would retry for minutes."""

from typing import Any
from urllib.parse import urlsplit

from ignite_trackers.core.libraries import import_extra

_SECONDS_FOR_AN_ANSWER = 10
_TRIAL_TAG = "ignite_trackers.trial"


def check_server(uri: str) -> None:
    """Raise at once in an outage. The client would also notice late that the server is back."""
    if _is_server(uri):
        _ask_once(uri, "/health", "GET")


def keeps_keys_as_files(client: Any, run_id: str) -> bool:
    """Whether it is the file store. A server doesn't say, so it is asked to hold a tag inside another."""
    uri = client.tracking_uri
    if not _is_server(uri):
        scheme = urlsplit(uri).scheme
        return uri != "databricks" and (scheme == "file" or len(scheme) <= 1)  # One letter is a drive's.
    client.set_tag(run_id, _TRIAL_TAG, "")
    inner = {"run_id": run_id, "key": f"{_TRIAL_TAG}/inner", "value": ""}
    is_held = _ask_once(uri, "/api/2.0/mlflow/runs/set-tag", "POST", json=inner, retry_codes=(502, 503, 504)).ok
    if is_held:
        client.delete_tag(run_id, inner["key"])
    client.delete_tag(run_id, _TRIAL_TAG)
    return not is_held


def _is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def _ask_once(uri: str, path: str, method: str, **options: Any) -> Any:
    credentials = import_extra("mlflow.utils.credentials", "mlflow").get_default_host_creds(uri)
    request = import_extra("mlflow.utils.rest_utils", "mlflow").http_request
    try:
        return request(credentials, path, method, max_retries=0, timeout=_SECONDS_FOR_AN_ANSWER, **options)
    except Exception:
        raise ConnectionError("MLflow's server doesn't answer") from None  # The error may quote a password.
