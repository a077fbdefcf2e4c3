"""gcp-storage-emulator, behind a front that enforces what it ignores.

The front adds: ifGenerationMatch=0; paging and startOffset in listings; the two 404 messages;
chunks in multiples of 256 KiB; no Range header while nothing is stored; the answer of a
finished upload session; and the folders of a bucket with a hierarchical namespace.
"""

import json
import logging
import re
import threading
import uuid
from urllib.parse import quote

from gcp_storage_emulator.server import create_server

from cloud.web import Request, Response, free_port, json_response, send

PAGE_ITEMS = 1000
CHUNK_UNIT = 256 * 1024


class GcsServer:
    scheme = "gs"

    def __init__(self):
        logging.getLogger("gcp_storage_emulator").setLevel(logging.ERROR)
        self.port = free_port()
        self._emulator = create_server("127.0.0.1", self.port, in_memory=True)
        # It would save all its metadata after each write, which is slow and only serves a restart.
        self._emulator._storage._write_config_to_file = lambda: None
        self._emulator.start()
        self._lock = threading.Lock()
        self._finished = {}
        self.folders = {}  # by bucket, for those that a test makes hierarchical

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._emulator.stop()

    def _call(self, method, target, body=b"", headers=None):
        request = Request(method, target, headers or {})
        request.body = body
        return send(self.port, request)

    def forward(self, request):
        _ = request.body  # a slow client must not hold the lock
        bucket, kind, name = re.search(r"/b/([^/]+)/(o|folders)/?(.*)", request.path).groups()
        with self._lock:
            if kind == "folders":
                return self._serve_folders(request, bucket, name)
            if bucket in self.folders and (made := request.query.get("name")):
                self.folders[bucket] |= {made[: end.end()] for end in re.finditer("/", made)}
            if "upload_id" in request.query:
                return self._continue_upload(request)
            if request.query.get("ifGenerationMatch") == "0":
                path = f"/storage/v1/b/{bucket}/o/{quote(request.query['name'], safe='')}"
                if self._call("GET", path).status == 200:
                    return self.error(412, message="A precondition did not hold.")
            response = send(self.port, request)
            if response.status == 404:
                if self._call("GET", f"/storage/v1/b/{bucket}").status == 404:
                    return self.error(404, message="The specified bucket does not exist.")
                return self.error(404, message=f"No such object: {bucket}/{name}")
        return page_of(request, response) if request.method == "GET" and not name else response

    def _serve_folders(self, request, bucket, name):
        folders = self.folders.get(bucket)
        if folders is None:
            return self.error(409, message="This is a flat bucket.")
        if request.method == "GET":
            found = sorted(one for one in folders if one.startswith(request.query["prefix"]))
            return json_response({"items": [{"name": one} for one in found]} if found else {})
        if name not in folders:
            return self.error(404, message="No such folder.")
        if any(one.startswith(name) for one in [*self.names(bucket), *folders - {name}]):
            return self.error(409, message="Not empty.")
        folders.remove(name)
        return Response(204)

    def _continue_upload(self, request):
        session = request.query["upload_id"]
        if session in self._finished:
            return self._finished[session]
        chunk = re.fullmatch(r"bytes \d+-(\d+)/(\d+)", request.headers["content-range"])
        if chunk and int(chunk[1]) + 1 < int(chunk[2]) and len(request.body) % CHUNK_UNIT:
            return self.error(400, message="A chunk must be a multiple of 256 KiB.")
        response = send(self.port, request)
        if response.headers.get("range") == "bytes=0-0":
            del response.headers["range"]
        if response.status == 200:
            self._finished[session] = response
        return response

    def variables(self, endpoint):
        return {"STORAGE_EMULATOR_HOST": endpoint}

    def make_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        body = json.dumps({"name": name}).encode()
        made = self._call("POST", "/storage/v1/b", body, {"content-type": "application/json"})
        assert made.status == 200
        return name

    def put(self, bucket, name, content):
        target = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(name, safe='')}"
        assert self._call("POST", target, content).status == 200

    def get(self, bucket, name):
        found = self._call("GET", f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}")
        return found.body if found.status == 200 else None

    def names(self, bucket):
        listing = json.loads(self._call("GET", f"/storage/v1/b/{bucket}/o").body)
        return sorted(item["name"] for item in listing["items"])

    def uploads(self, bucket):
        """Unfinished uploads cost nothing here, and cannot be listed."""
        return []

    @staticmethod
    def error(status, code="backendError", message="Injected.", headers=None):
        error = {"code": status, "message": message, "errors": [{"reason": code}]}
        return json_response({"error": error}, status, headers)

    @staticmethod
    def is_create(request):
        return "ifGenerationMatch" in request.query


def page_of(request, response):
    listing = json.loads(response.body)
    sizes = {item["name"]: item["size"] for item in listing["items"]}
    first = request.query.get("pageToken") or request.query.get("startOffset", "")
    folders = [name for name in listing["prefixes"] if name >= first or first.startswith(name)]
    names = sorted([name for name in sizes if name >= first] + folders)
    count = min(int(request.query.get("maxResults", PAGE_ITEMS)), PAGE_ITEMS)
    page = {
        "items": [{"name": name, "size": sizes[name]} for name in names[:count] if name in sizes],
        "prefixes": [name for name in names[:count] if name not in sizes],
        "nextPageToken": names[count] if len(names) > count else None,
    }
    return json_response({key: value for key, value in page.items() if value})
