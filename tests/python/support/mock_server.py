"""A server on loopback that plays S3, a web site and the hub, and can be slow or go wrong."""

import base64
import contextlib
import hashlib
import json
import re
import socket
import threading
import time
import uuid
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, quote_plus, unquote
from xml.etree import ElementTree

KEY, SECRET = "testkey", "testsecret"
BUCKET = "bucket"
COMMIT = "c0ffee" + "0" * 34


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    def __post_init__(self):
        # Some clients send the whole URL.
        path, _, query = re.sub(r"^https?://[^/]*", "", self.target).partition("?")
        self.path = unquote(path)
        self.query = dict(parse_qsl(query, keep_blank_values=True))


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # The connection is closed after this much of the body, or with -1 before the headers.
    cut_at: int | None = None
    # Seconds of silence before that.
    stall: float = 0


@dataclass
class Stored:
    data: bytes
    metadata: dict = field(default_factory=dict)
    etag: str = field(default_factory=lambda: f'"{uuid.uuid4().hex}"')


def xml(root, inner):
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}>{inner}</{root}>'.encode()


def refusal(status, code, more="", **headers):
    return Answer(status, xml("Error", f"<Code>{code}</Code><Message>No.</Message>{more}"), headers)


def ranged(request, data, headers):
    wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
    if wanted is None:
        return Answer(200, data, headers)
    first, last = wanted.groups()
    start = int(first) if first else max(len(data) - int(last), 0)
    stop = min(int(last) + 1, len(data)) if first and last else len(data)
    if start >= stop:
        return refusal(416, "InvalidRange")
    headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
    return Answer(206, memoryview(data)[start:stop], headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _paced(self, size):
        """Yields the slices of a body, no faster than a connection's rate."""
        step, start = 1 << 20, time.monotonic()
        for at in range(0, size, step):
            yield slice(at, stop := min(at + step, size))
            if self.server.rate:
                time.sleep(max(start + stop / self.server.rate - time.monotonic(), 0))

    def _serve(self):
        body = self.server.memory_for(self.path, int(self.headers.get("Content-Length", 0)))
        for part in self._paced(len(body)):
            if self.rfile.readinto(memoryview(body)[part]) < part.stop - part.start:
                raise ConnectionResetError
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.answer(Request(self.command, self.path, headers, body))
        if answer.cut_at != -1:
            self.send_response(answer.status)
            for name, value in ({"Content-Length": len(answer.body)} | answer.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            data = memoryview(b"" if self.command == "HEAD" else answer.body)[: answer.cut_at]
            for part in self._paced(len(data)):
                self.wfile.write(data[part])
                self.server.sent += part.stop - part.start
        if answer.cut_at is not None:
            self.server.stopping.wait(answer.stall)
            self.close_connection = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve


class MockServer(ThreadingHTTPServer):
    """The bucket's objects are also the site's files, under /web, and the hub's, under org/name."""

    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.log = {}, {}, []
        self.latency = self.rate = self.sent = 0
        self.secrets = {KEY: SECRET}  # With None, no signature, checksum or part is checked.
        self.region = None  # If set, no other is accepted.
        self.page_size = 1000
        self.hub_token = self.cdn = None
        # It gets each request, and what gives the usual answer.
        self.intercept = lambda request, usual: usual()
        self.stopping = threading.Event()
        self._lock = threading.RLock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.socket.close()

    def put(self, prefix, path):
        """Stores a file under `prefix`, or a folder's files below it."""
        for file in [path] if path.is_file() else filter(type(path).is_file, path.rglob("*")):
            key = prefix if file == path else f"{prefix}/{file.relative_to(path)}"
            self.objects[key] = Stored(file.read_bytes())

    def files(self, prefix=""):
        return {k[len(prefix) :]: v.data for k, v in self.objects.items() if k.startswith(prefix)}

    def answer(self, request):
        self.log.append(request)
        time.sleep(self.latency)
        kind = request.path.split("/")[1]
        serve = {BUCKET: self._s3, "web": self._web, "api": self._hub, "org": self._hub}.get(kind)
        usual = (lambda: serve(request)) if serve else lambda: refusal(404, "NoSuchBucket")
        answer = self.intercept(request, usual)
        request.body = b""
        return answer

    def _web(self, request):
        stored = self.objects.get(request.path.removeprefix("/web/"))
        return ranged(request, stored.data, {"ETag": stored.etag}) if stored else Answer(404)

    def _hub(self, request):
        if self.hub_token and request.headers.get("authorization") != f"Bearer {self.hub_token}":
            return Answer(401, headers={"X-Error-Code": "GatedRepo"})
        name, verb, rest = re.fullmatch(
            r"(?:/api/models)?/org/(.*?)/(\w+)/(.*)", request.path
        ).groups()
        files = self.files(f"{name}/")
        if not files:
            return Answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if verb == "revision":
            if rest not in ("main", "refs/pr/1"):
                return Answer(404, headers={"X-Error-Code": "RevisionNotFound"})
            return Answer(body=json.dumps({"sha": COMMIT}).encode())
        assert rest.startswith(COMMIT)
        if verb == "tree":
            start = int(request.query.get("cursor", 0))
            page = [
                {"type": "file", "path": path, "size": len(data)}
                | ({} if path.endswith(".json") else {"lfs": {}})
                for path, data in sorted(files.items())[start : start + self.page_size]
            ]
            link = f'<{self.url}{request.path}?cursor={start + len(page)}>; rel="next"'
            more = {"Link": link} if start + len(page) < len(files) else {}
            return Answer(body=json.dumps(page).encode(), headers=more)
        path = rest.partition("/")[2]
        if self.cdn and not path.endswith(".json"):
            signed = f"{self.cdn.url}/web/{name}/{quote(path)}?Signature={uuid.uuid4().hex}"
            return Answer(302, headers={"Location": signed})
        return ranged(request, files[path], {})

    def _check_signature(self, request):
        """botocore signs the request again."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        found = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(.*?)/\d+/(.*?)/s3/aws4_request, "
            r"SignedHeaders=(.*), Signature=(.*)",
            request.headers.get("authorization", ""),
        )
        if found is None:
            return refusal(403, "AccessDenied")
        key, region, names, signature = found.groups()
        if key not in self.secrets:
            return refusal(403, "InvalidAccessKeyId", f"<AWSAccessKeyId>{key}</AWSAccessKeyId>")
        if self.region not in (None, region):
            return refusal(400, "AuthorizationHeaderMalformed", f"<Region>{self.region}</Region>")
        must_be_signed = {name for name in request.headers if name.startswith("x-amz-")}
        headers = {name: request.headers[name] for name in {*names.split(";"), *must_be_signed}}
        # It escapes the path and the query anew, as S3 does.
        again = AWSRequest(
            request.method, self.url + quote(request.path), headers, params=request.query
        )
        again.context["timestamp"] = request.headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(key, self.secrets[key]), "s3", region)
        text = signer.string_to_sign(again, signer.canonical_request(again))
        if signer.signature(text, again) != signature:
            return refusal(403, "SignatureDoesNotMatch", f"<Headers>{request.headers}</Headers>")
        return None

    def _s3(self, request):
        if self.secrets is not None and (refused := self._check_signature(request)):
            return refused
        key = request.path[len(BUCKET) + 2 :]
        if request.method == "PUT" and self.secrets is not None and not _has_right_sum(request):
            return refusal(400, "BadDigest")
        with self._lock:
            if "list-type" in request.query:
                return self._list(request.query)
            if "uploads" in request.query or "uploadId" in request.query:
                return self._multipart(request, key)
            if request.method == "DELETE":
                self.objects.pop(key, None)
                return Answer(204)
            if request.method == "PUT":
                return self._store(request, key, Stored(request.body, _metadata_of(request)))
            stored = self.objects.get(key)
        if stored is None:
            return refusal(404, "NoSuchKey")
        if request.headers.get("if-match", stored.etag).strip('"') != stored.etag.strip('"'):
            return refusal(412, "PreconditionFailed")
        headers = {"ETag": stored.etag, "Last-Modified": "Mon, 05 Jan 2026 00:00:00 GMT"}
        return ranged(request, stored.data, headers | stored.metadata)

    def _store(self, request, key, stored):
        old = self.objects.get(key)
        etag = old and old.etag
        if request.headers.get("if-match", etag) != etag or (
            old and "if-none-match" in request.headers
        ):
            return refusal(412, "PreconditionFailed")
        self.objects[key] = stored
        return Answer(headers={"ETag": stored.etag})

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = set()
        for key in self.objects:
            first, slash, _ = key[len(prefix) :].partition(delimiter or "\0")
            if key.startswith(prefix):
                names.add((prefix + first + slash, bool(slash)))
        after = base64.b64decode(query.get("continuation-token", "")).decode()
        rest = sorted(name for name in names if name[0] > after)
        is_encoded = "encoding-type" in query
        text = f"<Name>{BUCKET}</Name>" + "<EncodingType>url</EncodingType>" * is_encoded
        for name, is_folder in (page := rest[: self.page_size]):
            shown = quote_plus(name, "/") if is_encoded else name
            if is_folder:
                text += f"<CommonPrefixes><Prefix>{shown}</Prefix></CommonPrefixes>"
                continue
            etag = self.objects[name].etag.replace('"', "&#34;")
            text += f"<Contents><Key>{shown}</Key><Size>{len(self.objects[name].data)}</Size>"
            text += f"<ETag>{etag}</ETag>"
            text += "<LastModified>2026-01-05T00:00:00.000Z</LastModified></Contents>"
        text += f"<IsTruncated>{str(page != rest).lower()}</IsTruncated>"
        if page != rest:
            token = base64.b64encode(page[-1][0].encode()).decode()
            text += f"<NextContinuationToken>{token}</NextContinuationToken>"
        return Answer(body=xml("ListBucketResult", text))

    def _multipart(self, request, key):
        if "uploads" in request.query:
            self.uploads[name := uuid.uuid4().hex + "+/=" * bool(self.secrets)] = (
                _metadata_of(request),
                {},
            )
            return Answer(body=xml("InitiateMultipartUploadResult", f"<UploadId>{name}</UploadId>"))
        if (name := request.query["uploadId"]) not in self.uploads:
            return refusal(404, "NoSuchUpload")
        metadata, parts = self.uploads[name]
        if request.method == "PUT":
            part = parts[int(request.query["partNumber"])] = Stored(request.body)
            return Answer(headers={"ETag": part.etag})
        if request.method == "POST":
            listed = [
                (parts[int(part.findtext("{*}PartNumber"))], part.findtext("{*}ETag"))
                for part in ElementTree.fromstring(bytes(request.body))
            ]
            sizes = {len(part.data) for part, _ in listed[:-1]}
            # Some servers take only equal parts.
            are_even = len(sizes) <= 1 and min(sizes, default=5 << 20) >= 5 << 20
            if self.secrets and not (are_even and all(p.etag == etag for p, etag in listed)):
                return refusal(400, "InvalidPart")
            stored = Stored(self.join([part.data for part, _ in listed]), metadata)
            if (answer := self._store(request, key, stored)).status != 200:
                return answer
        del self.uploads[name]
        if request.method == "DELETE":
            return Answer(204)
        return Answer(body=xml("CompleteMultipartUploadResult", f"<ETag>{stored.etag}</ETag>"))

    def memory_for(self, target, size):
        return bytearray(size)

    def join(self, parts):
        return b"".join(parts)


def _metadata_of(request):
    return {name: text for name, text in request.headers.items() if name.startswith("x-amz-meta-")}


def _has_right_sum(request):
    if "content-md5" in request.headers:
        return (
            base64.b64decode(request.headers["content-md5"]) == hashlib.md5(request.body).digest()
        )
    given = base64.b64decode(request.headers.get("x-amz-checksum-crc32", ""))
    return given == zlib.crc32(request.body).to_bytes(4, "big")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
