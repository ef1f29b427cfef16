"""Amazon S3 and the stores that speak its protocol, through s3fs."""

import contextlib
from typing import Any

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync
from s3fs import S3FileSystem

from siglip_jax.storage.blocks import BLOCK
from siglip_jax.storage.outages import EmptyFile, Fault, Unusable
from siglip_jax.storage.store import Store, Version, replaced

CONNECTIONS = 128  # botocore's 10 are fewer than the blocks that are fetched ahead
BROKEN_CONNECTION = (
    *(boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError),
    *(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError),
    ResponseParserError,  # a listing that was cut short, or a proxy's page in its place
)
NO_LOGIN = (
    *(boto.PartialCredentialsError, boto.CredentialRetrievalError, boto.ProfileNotFound),
    *(boto.SSOError, boto.TokenRetrievalError, boto.ConfigParseError),
)
BAD_LOGIN_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}


class Client(S3FileSystem):
    retries = 1  # botocore repeats a request a few times already, and `Store.retry` does the rest.

    def __init__(self, **options: Any):
        """`options` include those of the user's fsspec configuration."""
        super().__init__(**options)
        self.config_kwargs: dict[str, Any] = {
            "max_pool_connections": CONNECTIONS,
            **self.config_kwargs,
        }

    async def get_range(self, url: str, start: int, end: int, **condition: str) -> dict[str, Any]:
        """The whole answer. `cat_file` takes no condition, and drops the size and the ETag."""
        bucket, key, _ = self.split_path(url)
        answer = await self._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}", **condition
        )
        try:
            return answer | {"Body": await answer["Body"].read()}
        finally:
            answer["Body"].close()


class S3Store(Store):
    def __init__(self) -> None:
        super().__init__(Client)

    def kind(self, url: str) -> str | None:
        """Not by `info`, whose HEAD is refused without a reason, and is refused for every absent
        key, such as a folder's name, where a policy opens only a part of the bucket."""
        _, key, _ = self.client.split_path(url)
        try:
            if not key:
                self._first_key(url, "")
                return "directory"
            with contextlib.suppress(PermissionError):  # One may be let read, but not list.
                if self._first_key(url, f"{key}/"):
                    return "directory"
            return "file" if self._is_file(url, key) else None
        except FileNotFoundError:
            return None

    def open(self, url: str) -> Version:
        """The first block's answer tells the size and the version too."""
        try:
            first = self._get(url, 0, BLOCK)
        except EmptyFile:
            first = {"Body": b""}

        def fetch(start: int, end: int) -> bytes:
            answer = self._get(url, start, end, IfMatch=first["ETag"])
            if answer["ETag"] != first["ETag"]:  # Not every store heeds the condition.
                raise replaced(url)
            return answer["Body"]

        size = first.get("ContentRange", "").rpartition("/")[2]
        return Version(first["Body"], int(size or len(first["Body"])), fetch)

    def diagnose(self, error: Exception) -> Fault:
        if isinstance(error, boto.NoCredentialsError):
            raise Unusable(
                "found no credentials for s3://: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE; for a public bucket, set FSSPEC_S3_ANON=true"
            ) from None
        if isinstance(error, NO_LOGIN):
            raise Unusable(f"cannot load the credentials for s3://: {error}") from None
        if isinstance(error, boto.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise Unusable(f"{error}; set AWS_CA_BUNDLE to the store's certificate") from None
        if isinstance(answer := error.__cause__, boto.ClientError):  # which s3fs has translated
            code = answer.response["Error"].get("Code")
            if code in BAD_LOGIN_CODES:
                raise Unusable(f"s3:// refuses the credentials ({code}): renew them") from None
            status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            message = answer.response["Error"].get("Message") or f"HTTP {status}"
            return Fault.of(Exception(message), 408 if code == "RequestTimeout" else status)
        fault = Fault.of(error)
        return fault._replace(transient=fault.transient or isinstance(error, BROKEN_CONNECTION))

    def _is_file(self, url: str, key: str) -> bool:
        try:
            self._get(url, 0, 1)
        except EmptyFile:
            pass
        except PermissionError:
            return self._first_key(url, key) == key
        return True

    def _first_key(self, url: str, prefix: str) -> str | None:
        options = {"Bucket": self.client.split_path(url)[0], "Prefix": prefix, "MaxKeys": 1}
        found = self.retry(url, self.client.call_s3, "list_objects_v2", **options).get("Contents")
        return found[0]["Key"] if found else None

    def _get(self, url: str, start: int, end: int, **condition: str) -> dict[str, Any]:
        client = self.client
        return self.retry(url, sync, client.loop, client.get_range, url, start, end, **condition)
