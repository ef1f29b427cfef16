"""S3 on loopback: moto, behind a front that counts requests and fails them. It runs only under
`tests/isolated.sh`."""

import logging
import socket
import threading
from urllib.parse import quote, unquote

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import ThreadedWSGIServer

from tests.bucket.server import is_isolated

logging.getLogger("werkzeug").setLevel(logging.CRITICAL)  # It logs every request.


class S3Server(ThreadedWSGIServer):
    """`fault(request)` may answer with a status and S3's code for it, with "cut" to hang up
    half-way through an answer, or with "drop" to hang up before it."""

    def __init__(self):
        assert is_isolated()
        self.moto, self.one_at_a_time = create_backend_app("s3"), threading.Lock()
        assert self.moto.test_client().put("/bucket").status_code == 200
        super().__init__("127.0.0.1", 0, self.answer)
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def reset(self):
        self.requests, self.failed = [], []
        self.fault, self.heeds_conditions = lambda request: None, True

    def put(self, path, content):
        """As another host would."""
        url, signed = quote(str(path).removeprefix("s3:/")), {"Authorization": "theirs"}
        assert self.moto.test_client().put(url, data=content, headers=signed).status_code == 200

    def fail(self, times, matching, how):
        self.fault = lambda request: (
            how if matching in request and len(self.failed) < times else None
        )

    @Request.application
    def answer(self, asked):
        signed = "signed" if "Authorization" in asked.headers else "anonymous"
        where = f"{unquote(asked.full_path)} {asked.headers.get('Range', '')}"
        self.requests.append(request := f"{asked.method} {where} {signed}")
        if fault := self.fault(request):
            self.failed.append(request)
        if fault == "drop":
            asked.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return Response()
        if isinstance(fault, tuple):
            status, code = fault
            return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)
        if not self.heeds_conditions:
            asked.environ.pop("HTTP_IF_MATCH", None)
        with self.one_at_a_time:
            # The bucket is public, unless `fault` says otherwise.
            asked.environ.setdefault("HTTP_AUTHORIZATION", "public")
            answer = Response.from_app(self.moto, asked.environ, buffered=True)
        if fault == "cut":
            content = answer.get_data()
            answer.response = [content[: len(content) // 2]]
        return answer
