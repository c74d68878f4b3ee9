"""Servers on loopback: Microsoft's Azure emulator, a stand-in for Google's store, and a proxy that injects faults."""

import base64
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.minio import BUCKET


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | {k.lower(): v for k, v in dict(headers).items()}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def _serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, endpoint=f"http://127.0.0.1:{server.server_port}")
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Proxy(_Handler):
    def answer(self, body):
        fault = self.server.fault(self.command, self.path)
        if fault in (403, 503):
            code = "AccessDenied" if fault == 403 else "ServiceUnavailable"
            return self.reply(fault, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        connection = http.client.HTTPConnection(self.server.target)
        connection.request(self.command, self.path, body, headers)
        response = connection.getresponse()
        data = response.read()
        connection.close()
        if fault == "lose the reply":
            self.reply(500, b"<Error><Code>InternalError</Code><Message>The reply was lost</Message></Error>")
        elif fault == "hang up":
            self.close_connection = True
        else:
            passed = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
            self.reply(response.status, data, passed)


def s3_proxy(endpoint):
    """Set its `fault(method, path)` to return 403 or 503 in place of a request, or "lose the reply" or "hang up"."""
    return _serving(_Proxy, target=urlsplit(endpoint).netloc, fault=lambda method, path: None)


class _Google(_Handler):
    """As much of the JSON API as gcsfs uses here. It shows what gcsfs sends, not what Google does."""

    def answer(self, body):
        url = urlsplit(self.path)
        query, (bucket, _, name) = dict(parse_qsl(url.query)), url.path.partition("/b/")[2].partition("/o")
        name, objects = unquote(name[1:]), self.server.objects
        with self.server.lock:
            if self.server.refusing:
                self.json(401, {"error": {"code": 401, "message": "Anonymous caller does not have access."}})
            elif bucket != BUCKET or (name and name not in objects):
                self.json(404, {"error": {"code": 404, "message": "Not Found"}})
            elif url.path.startswith("/upload/"):
                self.upload(query, body)
            elif self.command == "DELETE":
                del objects[name]
                self.reply(204)
            elif query.get("alt") == "media":
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                data = objects[name][first : last + 1]
                self.reply(206, data) if data else self.reply(416, b"Request range not satisfiable")
            else:
                self.json(200, self.described(name) if name else self.listing(query))

    def upload(self, query, body):
        uploads = self.server.uploads
        if query.get("uploadType") == "resumable":
            uploads[number := secrets.token_hex()] = [json.loads(body)["name"], b""]
            return self.reply(200, headers={"Location": f"{self.server.endpoint}/upload/b/{BUCKET}/o?id={number}"})
        if self.command == "DELETE":
            return self.reply(499)
        if "id" in query:
            uploads[query["id"]][1] += body
            name, data = uploads[query["id"]]
            if self.headers["Content-Range"].endswith("/*"):
                return self.reply(308, headers={"Range": f"bytes=0-{len(data) - 1}"})
        else:
            _, metadata, media, _ = (b"\n" + body).split(b"\n" + body.partition(b"\n")[0])
            name, data = json.loads(metadata.partition(b"\n\n")[2])["name"], media.partition(b"\n\n")[2]
        if query.get("ifGenerationMatch") == "0" and name in self.server.objects:
            return self.json(412, {"error": {"code": 412, "message": "Precondition Failed"}})
        self.server.objects[name] = data
        self.json(200, self.described(name))

    def listing(self, query):
        prefix = query.get("prefix", "")
        rests = [name.removeprefix(prefix) for name in sorted(self.server.objects) if name.startswith(prefix)]
        below = {rest for rest in rests if query.get("delimiter") and "/" in rest}
        folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in below})
        return {"items": [self.described(prefix + rest) for rest in rests if rest not in below], "prefixes": folders}

    def described(self, name):
        size, now = str(len(self.server.objects[name])), time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": size, "updated": now}

    def json(self, status, value):
        self.reply(status, json.dumps(value).encode())


@contextmanager
def google_stand_in(patch):
    """gcsfs is kept from looking for credentials, and so from asking a metadata server."""
    patch.setenv("NO_GCE_CHECK", "true")
    patch.setenv("GCSFS_NO_TELEMETRY", "1")
    pytest.importorskip("gcsfs", reason="needs the gcs extra; scripts/stores installs it")
    from fsspec.config import conf

    with _serving(_Google, objects={}, uploads={}, lock=threading.Lock(), refusing=False) as server:
        patch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        for protocol in ("gs", "gcs"):
            patch.setitem(conf, protocol, {"token": "anon", "endpoint_url": server.endpoint})
        yield server


def azure_connection(port, key):
    endpoint = f"http://127.0.0.1:{port}/rankmesh"
    return f"DefaultEndpointsProtocol=http;AccountName=rankmesh;AccountKey={key};BlobEndpoint={endpoint};"


@contextmanager
def azurite(patch):
    """Yields its port. Given a connection string, adlfs looks for no other credentials and no other endpoint."""
    adlfs = pytest.importorskip("adlfs", reason="needs the azure extra; scripts/stores installs it")
    if not shutil.which("azurite-blob"):
        pytest.skip("needs the program azurite-blob; scripts/stores installs it")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = base64.b64encode(secrets.token_bytes(32)).decode()
    patch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(port, key))
    flags = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--skipApiVersionCheck"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"AZURITE_ACCOUNTS": f"rankmesh:{key}"}
        command = ["azurite-blob", *flags, "--silent", "--inMemoryPersistence"]
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert any("listens on" in line for line in server.stdout), "azurite did not start"
                adlfs.AzureBlobFileSystem(skip_instance_cache=True).mkdir(BUCKET)
                yield port
            finally:
                server.kill()
                adlfs.AzureBlobFileSystem.clear_instance_cache()
