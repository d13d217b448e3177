"""Serves the page, live. It only reads, and a request names runs and keys, never files."""

import errno
import html
import ipaddress
import os
import secrets
import socket
import sys
import threading
import webbrowser
import zlib
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, MethodNotAllowed, NotFound
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from ignite_trackers.core.libraries import if_imported
from ignite_trackers.report.page.curves import Zoom, curve_table
from ignite_trackers.report.page.document import as_json, chart_library, document
from ignite_trackers.report.page.live import LiveRuns
from ignite_trackers.report.page.media import DOWNLOAD, media_item, media_steps, type_of
from ignite_trackers.report.page.overview import Options, run_details
from ignite_trackers.runs.discovery import Location, listed

_USUAL_PORTS = range(6116, 6136)  # The same one at each start keeps a tunnel and a bookmark working.
_MOST_POINTS = 20_000
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",  # The address may hold the token.
    "Cross-Origin-Resource-Policy": "same-origin",
}


class _Quiet(WSGIRequestHandler):
    def log(self, *_: Any) -> None:
        """A line for each poll would bury the address."""


class PageServer:
    """What `show_runs` returns. It serves from a thread until `close`, and in a notebook it shows as the page.

    Attributes:
        url: the page's address. It has the `token` if the server is open to other machines.
        token: lets in a request that comes under another name than this machine's own, as from a proxy.
    """

    def __init__(self, locations: Sequence[Location], host: str, port: int | None, options: Options) -> None:
        self.token = secrets.token_urlsafe(24)
        self._runs = LiveRuns(locations, options)
        self._lock = threading.Lock()  # Reading on changes the arrays that an answer is made from.
        self._library = chart_library().encode()
        self._runs.refresh(0)
        self.notices = self._runs.notices()
        with _listen(host, port) as listener:
            address, self.port = listener.getsockname()[:2]
            self._server = make_server(
                address, self.port, self._app, True, request_handler=_Quiet, fd=listener.fileno()
            )
        self.is_open_to_others = not _is_loopback(address)
        name = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{self.port}/"
        self.url += f"?token={self.token}" if self.is_open_to_others or not _is_this_machine(self.url) else ""
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.1], name="page server", daemon=True)
        self._thread.start()

    def open_browser(self) -> None:
        """Not on a Linux machine without a screen, where a text browser would take over the terminal."""
        if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            threading.Thread(target=webbrowser.open, args=[self.url], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._thread.join()

    def __enter__(self) -> "PageServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<PageServer at {self.url}>"

    def _repr_html_(self) -> str:
        """A hosted notebook's browser can't reach this machine's ports, and goes through the host's proxy."""
        url = self.url
        if evaluate := if_imported("google.colab.output", "eval_js"):
            url = f"{evaluate(f'google.colab.kernel.proxyPort({self.port})').rstrip('/')}/?token={self.token}"
        elif prefix := os.environ.get("JUPYTERHUB_SERVICE_PREFIX"):
            url = f"{prefix.rstrip('/')}/proxy/{self.port}/?token={self.token}"
        return f'<iframe style="width: 100%; height: 800px; border: 0" src="{html.escape(url)}"></iframe>'

    def _app(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        request = Request(environ)
        try:
            self._admit(request)
            with self._lock:
                response = self._answer(request)
        except HTTPException as error:
            response = Response(error.description, error.code, mimetype="text/plain")
        except (LookupError, OSError) as error:  # A run may be gone since the page has heard of it.
            response = Response(str(error), 404, mimetype="text/plain")
        except ValueError as error:
            response = Response(str(error), 400, mimetype="text/plain")
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response(environ, start_response)

    def _admit(self, request: Request) -> None:
        """Another site can point its own name at this machine. The browser then sends that name, and no token."""
        has_token = secrets.compare_digest(request.args.get("token", "").encode(), self.token.encode())
        is_local = not self.is_open_to_others and _is_this_machine(f"//{request.headers.get('Host', '')}")
        if not (has_token or is_local):
            raise Forbidden("This address needs the token that `ignite-trackers show` printed. Add ?token=... to it.")
        if request.method not in ("GET", "HEAD"):
            raise MethodNotAllowed(description="This server only reads.")
        # All is told by the query, so a proxy's prefix may be taken off the path or left on it.
        if not request.path.endswith("/") or ".." in request.path:
            raise NotFound("The page's address ends in a slash.")

    def _answer(self, request: Request) -> Response:
        part = request.args.get("part")
        if part is None:
            library = _address(request, part="library", version=zlib.crc32(self._library))
            return Response(document({"view": ""}, library), mimetype="text/html")
        if part == "library":
            return Response(self._library, mimetype="text/javascript", headers={"Cache-Control": "max-age=31536000"})
        if part == "file":
            run = self._runs.run(request.args["run"])
            _, entry = run.media[request.args["key"]][int(request.args["index"])]
            path = run.file(entry["path"])
            media_type = type_of(entry["kind"], path.suffix)
            return send_file(path, request.environ, media_type, as_attachment=media_type == DOWNLOAD)
        return Response(as_json(self._data(part, request)), mimetype="application/json")

    def _data(self, part: str, request: Request) -> Any:
        query = request.args
        if part == "state":
            return self._runs.poll(query.get("cursor", ""))
        if part == "curves":
            most = min(max(int(query["most"]), 10), _MOST_POINTS)
            zoom = None
            if "axis" in query:
                zoom = Zoom(query["axis"], float(query["low"]), float(query["high"]), abs(int(query["lead"])))
            return [
                curve_table(self._runs.run(location), query["key"], most, zoom).packed(have)
                for location, have in zip(query.getlist("run"), query.getlist("have"), strict=True)
            ]
        run = self._runs.run(query["run"])
        if part == "details":
            return run_details(run)
        if part == "steps":
            return media_steps(run.media[query["key"]])
        if part == "item":
            step, entry = run.media[query["key"]][int(query["index"])]
            # With the file's name in it, the address changes when a resume replaces the picture.
            where = {"part": "file", **{name: query[name] for name in ("run", "key", "index")}}
            return media_item(run, step, entry, lambda path, _: _address(request, **where, name=path.name))
        raise BadRequest("There is no such part.")


def _address(request: Request, **query: object) -> str:
    token = {"token": request.args["token"]} if "token" in request.args else {}
    return f"?{urlencode({**query, **token}, errors='replace')}"


def _is_this_machine(url: str) -> bool:
    """The port may be any, since a tunnel has its own."""
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or _is_loopback(name)
    except ValueError:
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _listen(host: str, port: int | None) -> socket.socket:
    if port is not None and not 0 <= port < 2**16:
        raise ValueError(f"A port is a number from 0 to 65535, unlike {port}.")
    for candidate in [*_USUAL_PORTS, 0] if port is None else [port]:
        try:
            return socket.create_server((host, candidate), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise OSError(f"The page can't be served on {host!r}, port {candidate}: {error.strerror}.") from None
    raise OSError(f"Port {port} is in use, perhaps by another `show`. Give another port, or none to get a free one.")


def show_runs(
    *locations: Location | Iterable[Location], port: int | None = None, host: str = "127.0.0.1"
) -> PageServer:
    """Serve the live page of `ignite-trackers show` from this process. As a notebook cell's result, it shows there.

    It takes what `read_runs` takes, and waits for runs that don't exist yet. The result has the `url` and `close()`.

    Example:
        >>> with show_runs("runs") as page:
        ...     page.url.startswith("http://127.0.0.1:")
        True
    """
    return PageServer(listed(locations) or ["."], host, port, Options())
