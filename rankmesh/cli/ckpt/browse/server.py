"""The command, and HTTP. It listens on the loopback address only, and answers GET and HEAD only."""

import re
import sys
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from rankmesh.checkpoint.store import Url, open_store
from rankmesh.cli.ckpt import text
from rankmesh.cli.ckpt.browse.site import Reply, Site
from rankmesh.spec.errors import CheckpointNotFound, ConfigError

# Any port, for a tunnel's sake. Another name means that some site has pointed its own DNS at this machine.
_OWN_HOST = r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?"
_HEADERS = (
    (
        "Content-Security-Policy",
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'",
    ),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
)


def browse(url: str, /, *, port: int = 0, json: bool = False) -> None:
    """Serve read-only pages about the runs in a folder, on this machine only, until Ctrl-C.

    Parameters
    ----------
    url
        A folder of runs, a run, or a checkpoint.
    port
        To listen on. 0 takes a free one.
    json
        Print the address as JSON.
    """
    with open_server(url, port) as server, suppress(KeyboardInterrupt):
        address = f"http://127.0.0.1:{server.server_port}/"
        if json:
            text.print_json({"url": address})
            sys.stdout.flush()
        else:
            text.say(f"Open {address} to browse {url}. Ctrl-C stops.")
        server.serve_forever()


def open_server(url: Url, port: int = 0) -> ThreadingHTTPServer:
    if not 0 <= port <= 65535:
        raise ConfigError(f"--port must be from 0 to 65535, not {port}.")
    root = open_store(url)
    if not root.entries():  # a mistyped folder, bucket or credential is reported here, not in the browser
        raise CheckpointNotFound(f"There is nothing in {root.url}.")
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), partial(_Handler, Site(root)))
    except OSError as error:
        raise ConfigError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, site: Site, *arguments: Any) -> None:
        self._site = site
        with suppress(ConnectionError):  # the browser has moved on
            super().__init__(*arguments)

    def do_GET(self) -> None:
        reply = self._reply()
        self.send_response(reply.status)
        for name, value in (("Content-Type", reply.kind), ("Content-Length", str(len(reply.body))), *_HEADERS):
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _reply(self) -> Reply:
        if not re.fullmatch(_OWN_HOST, self.headers.get("Host", ""), re.IGNORECASE):
            return Reply(HTTPStatus.FORBIDDEN, "text/plain", b"Open this page as 127.0.0.1 or localhost.\n")
        # Another site may link here, but must not have the browser fetch from the store unseen.
        foreign = self.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if foreign and self.headers.get("Sec-Fetch-Dest") != "document":
            return Reply(HTTPStatus.FORBIDDEN, "text/plain", b"Other sites may not embed this page.\n")
        route, _, query = self.path.partition("?")
        return self._site.answer(route, dict(parse_qsl(query, errors="surrogateescape")))
