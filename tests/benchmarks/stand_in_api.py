"""A stand-in for the API server, for clusters that a real one cannot load on a small machine.

It keeps each object as ready-made JSON. It serves lists in pages, watches, and writes, over plain
HTTP on loopback. It has no RBAC, validation, protobuf or compression, and an apply is a merge.
"""

import contextlib
import json
import queue
import threading
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_ABSENT = ("devicetaintrules",)
_VERSION = b'{"gitVersion":"v1.34.3"}'
_NOT_FOUND = b'{"message":"not found"}'


def encode(item):
    return json.dumps(item, separators=(",", ":")).encode()


def merged(old, patch):
    """Applies a JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    new = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


class StandInApi(ThreadingHTTPServer):
    """`on_write(plural, item)` may change an object before it is stored, as an agent would."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.on_write = lambda plural, item: None
        self.lock = threading.RLock()
        self.version = 1
        self.objects = defaultdict(dict)  # The JSON and the selectable fields, by plural and key.
        self.history = defaultdict(list)  # Each is a version, the fields and a watch event.
        self.watchers = defaultdict(list)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def write_kubeconfig(self, path):
        config = {
            "clusters": [{"name": "stand-in", "cluster": {"server": self.url}}],
            "users": [{"name": "stand-in", "user": {"token": "none"}}],
            "contexts": [
                {"name": "stand-in", "context": {"cluster": "stand-in", "user": "stand-in"}}
            ],
            "current-context": "stand-in",
        }
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        return path

    def load(self, plural, namespace, name, data, fields):
        """Stores an object and tells no watcher. Field selectors see `fields` and its name."""
        fields = {"metadata.namespace": namespace, "metadata.name": name, **fields}
        self.objects[plural][namespace, name] = data, fields

    def write(self, plural, namespace, name, patch):
        with self.lock:
            data, fields = self.objects[plural].get((namespace, name), (None, {}))
            item = merged(json.loads(data) if data else {}, patch)
            self.version += 1
            item["metadata"].setdefault("uid", str(uuid.uuid4()))
            item["metadata"]["resourceVersion"] = str(self.version)
            self.on_write(plural, item)
            self.load(plural, namespace, name, encode(item), fields)
            stored, fields = self.objects[plural][namespace, name]
            event = b'{"type":"%s","object":%s}\n' % (b"MODIFIED" if data else b"ADDED", stored)
            self.history[plural].append((self.version, fields, event))
            for watcher in self.watchers[plural]:
                watcher.put((fields, event))
        return stored


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        plural, namespace, name, query = self._target()
        if self.path == "/version":
            self._reply(_VERSION)
        elif not plural:
            self._reply(b"{}")
        elif plural in _ABSENT:
            self._reply(None)
        elif name:
            self._reply(self.server.objects[plural].get((namespace, name), [None])[0])
        elif "watch" in query:
            self._watch(plural, _selector(namespace, query), query)
        else:
            self._list(plural, _selector(namespace, query), query)

    def do_PATCH(self):
        plural, namespace, name, _ = self._target()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if plural == "selfsubjectreviews":
            self._reply(b'{"status":{"userInfo":{"username":"stand-in"}}}')
        else:
            name = name or body["metadata"]["name"]
            self._reply(self.server.write(plural, namespace, name, body))

    do_POST = do_PUT = do_PATCH

    def _target(self):
        url = urlsplit(self.path)
        parts = url.path.split("/")[4 if url.path.startswith("/apis/") else 3 :]
        namespace, parts = (parts[1], parts[2:]) if parts[:1] == ["namespaces"] else ("", parts)
        plural, name, *_ = *parts, "", ""
        return plural, namespace, name, dict(parse_qsl(url.query))

    def _reply(self, data):
        self.send_response(200 if data else 404)
        self.send_header("Content-Length", str(len(data or _NOT_FOUND)))
        self.end_headers()
        self.wfile.write(data or _NOT_FOUND)

    def _list(self, plural, selects, query):
        with self.server.lock:
            every, version = list(self.server.objects[plural].values()), self.server.version
        items, metadata = [], {"resourceVersion": str(version)}
        for index in range(int(query.get("continue", 0)), len(every)):
            if len(items) == int(query.get("limit", -1)):
                metadata["continue"] = str(index)
                break
            if selects(every[index][1]):
                items.append(every[index][0])
        self._reply(b'{"metadata":%s,"items":[%s]}' % (encode(metadata), b",".join(items)))

    def _watch(self, plural, selects, query):
        events = queue.SimpleQueue()
        with self.server.lock:
            for version, fields, event in self.server.history[plural]:
                if version > int(query["resourceVersion"]):
                    events.put((fields, event))
            self.server.watchers[plural].append(events)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            while True:
                fields, event = events.get(timeout=int(query["timeoutSeconds"]))
                if selects(fields):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
        except queue.Empty:
            self.wfile.write(b"0\r\n\r\n")
        finally:
            with self.server.lock:
                self.server.watchers[plural].remove(events)


def _selector(namespace, query):
    terms = [term.partition("=") for term in query.get("fieldSelector", "").split(",") if term]
    terms += [("metadata.namespace", "=", namespace)] if namespace else []
    return lambda fields: all(
        (fields.get(key.rstrip("!"), "") == value) != key.endswith("!") for key, _, value in terms
    )
