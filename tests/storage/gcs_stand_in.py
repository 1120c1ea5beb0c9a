"""The routes of Google Cloud Storage's JSON API that gcsfs and TensorStore use for small files, on loopback."""

import datetime
import http.server
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl, unquote, urlparse

PAGE = 3  # entries of a listing


class StandIn(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}  # the content and the description of each, by name
        self.generations = itertools.count(1)
        self.lock = threading.Lock()

    @property
    def variables(self):
        """What points both clients at this server alone, with a made-up token and no look-up of a cloud's metadata."""
        address = f"127.0.0.1:{self.server_port}"
        return {
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
            **dict.fromkeys(("FSSPEC_GCS_TOKEN", "FSSPEC_GS_TOKEN"), "anon"),
            **dict.fromkeys(("NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"), "true"),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up-token",
            "no_proxy": "127.0.0.1",
        }


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlparse(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/bucket(/o)?/?(.*)", url.path)
        with self.server.lock:
            status, content, headers = self.respond(route, query, body) if route else (404, b"", {})
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def respond(self, route, query, body):
        files = self.server.files
        name = unquote(route[2]) or query.get("name")
        if query.get("uploadType") == "multipart":
            boundary = b"--" + re.search(r'boundary="(.*)"', self.headers["Content-Type"])[1].encode()
            about, data = (part.partition(b"\n\n")[2][:-1] for part in body.split(boundary)[1:3])
            name, body = json.loads(about)["name"], data
        if not name:
            return 200, self.listing(query) if route[1] else {"kind": "storage#bucket", "name": "bucket"}, {}
        content, about = files.get(name, (None, {"generation": "0"}))
        if content is None and self.command != "POST":
            return 404, {"error": {"code": 404, "message": "No such object"}}, {}
        if query.get("ifGenerationMatch", about["generation"]) != about["generation"]:
            return 412, {"error": {"code": 412, "message": "A precondition did not hold"}}, {}
        if query.get("ifGenerationNotMatch") == about["generation"]:
            return 304, b"", {}
        if self.command == "DELETE":
            del files[name]
            return 204, b"", {}
        if self.command == "POST":
            now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
            about = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(body))}
            about |= {"generation": str(next(self.server.generations)), "updated": now, "timeCreated": now}
            files[name] = body, about
        if query.get("alt") != "media":
            return 200, about, {}
        headers = {"x-goog-generation": about["generation"]}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}

    def listing(self, query):
        prefix = query.get("prefix", "")
        entries = set()
        for name in self.server.files:
            if name.startswith(prefix) and name >= query.get("startOffset", ""):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                entries.add(prefix + first + slash if query.get("delimiter") else name)
        later = sorted(entry for entry in entries if entry > query.get("pageToken", ""))
        return {
            "kind": "storage#objects",
            "items": [self.server.files[name][1] for name in later[:PAGE] if not name.endswith("/")],
            "prefixes": [name for name in later[:PAGE] if name.endswith("/")],
            **({"nextPageToken": later[PAGE - 1]} if later[PAGE:] else {}),
        }

    def log_message(self, *_):
        pass
