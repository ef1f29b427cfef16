"""Google Cloud Storage, through gcsfs."""

import logging

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable
from google.auth.exceptions import GoogleAuthError, TransportError

from siglip_jax.storage.outages import Fault
from siglip_jax.storage.store import Store

# gcsfs logs a traceback for each error that it raises. Those are all handled here.
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)


class GoogleStore(Store):
    def __init__(self) -> None:
        super().__init__(GCSFileSystem)

    def describe(self, url: str) -> tuple[int, dict[str, str]]:
        """In one request. gcsfs's `info` makes two or three, in case the name is a folder's."""
        bucket, key, _ = self.client.split_path(url)
        found = self.retry(url, self.client.call, "GET", "b/{}/o/{}", bucket, key, json_out=True)
        return int(found["size"]), {"generation": found["generation"]}

    def diagnose(self, error: Exception) -> Fault:
        fault = Fault.of(error, error.code if isinstance(error, HttpError) else None)
        if isinstance(error, GoogleAuthError):
            if error.retryable or isinstance(error, TransportError):
                return fault._replace(transient=True)
            return fault._replace(status=401)  # such as an expired login
        if fault.reason.startswith("Forbidden"):
            return fault._replace(status=403)
        return fault._replace(transient=fault.transient or is_retriable(error))
