"""The page: cameras, incidents with their evidence, notices and dismissals."""

import re
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import jinja2
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.wording import clip_time, local_time
from patchcanary.media.images import read_image
from patchcanary.monitor.events import message_of
from patchcanary.ops.pixels import Pixels, encode_jpeg, shrink
from patchcanary.watch.store.evidence import notice_picture
from patchcanary.watch.store.files import INCIDENT_ID
from patchcanary.watch.store.incidents import IncidentStore, Selection, UnknownIncident
from patchcanary.watch.web.access import Access, read_form
from patchcanary.watch.web.metrics import Metrics

_HERE = Path(__file__).parent
_ROWS_ON_A_PAGE, _SUPPRESSED_SHOWN, _THUMBNAIL_SIDE, _CAMERA_SIDE = 30, 50, 320, 960
_OWN_ADDRESS = re.compile(r"([\w-]+(/[\w-]+)*)?(\?.*)?")
"""An address below the page's root. It can name no other host, and cannot climb out of a proxy's path."""


class Page:
    """The web site of a store. A finished run has no `metrics`. Links are relative, so a proxy may add any path."""

    def __init__(self, store: IncidentStore, metrics: Metrics | None, unfinished_clips: Container[str]) -> None:
        self.access = Access(store.folder)
        self._store, self._metrics, self._unfinished_clips = store, metrics, unfinished_clips
        self._feeds = metrics.feeds if metrics else ()
        self._templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_HERE / "templates"), autoescape=True)
        self._templates.filters.update(local_time=local_time, clip_time=clip_time, as_path=PurePath)
        self._templates.globals.update(message_of=message_of, notice_picture=partial(notice_picture, store.folder))

    def app(self) -> Starlette:
        """The ASGI application."""
        private, store = self.access.private, self._store
        routes: list[BaseRoute] = [
            private("/", lambda request: self._list(request, "overview.html", store.closed)),
            private("/notices", lambda request: self._list(request, "notices.html", store.notices)),
            private("/notices/{id}.jpg", self._notice_picture),
            private("/cameras/{index:int}.jpg", self._camera_picture),
            private("/dismissals", lambda request: self._render(request, "dismissals.html", rows=store.dismissed())),
            private("/incidents/{id}", self._incident),
            private("/evidence/{id}/thumbnail", self._thumbnail),
            private("/evidence/{id}/{kind}", self._evidence),
            private("/incidents/{id}/dismiss", self._dismiss, "POST"),
            private("/incidents/{id}/undo", self._undo, "POST"),
            private("/sign-out", self.access.sign_out, "POST"),
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
            *(self._metrics.routes(self.access.is_allowed) if self._metrics else ()),
            Route("/{address:path}/", _drop_trailing_slash, methods=["GET", "POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: self._error, PatchcanaryError: self._error})
        # Starlette's own redirects are absolute, so they would lead out of a proxy's path.
        app.router.redirect_slashes = False
        return app

    def _list(self, request: Request, template: str, select: Callable[[Selection, int], list[Any]]) -> Response:
        query = {key: value for key, value in request.query_params.items() if value and key in Selection.model_fields}
        try:
            # The rows beyond one page show that there are older ones, even if some are damaged.
            rows = select(Selection.model_validate(query), 2 * _ROWS_ON_A_PAGE)
        except ValidationError as error:
            problem = error.errors()[0]
            raise HTTPException(400, f"The address has a wrong {problem['loc'][0]!r}. {problem['msg']}.") from None
        names = self._store.cameras() | {feed.name for feed in self._feeds}
        shown, has_older = rows[:_ROWS_ON_A_PAGE], len(rows) > _ROWS_ON_A_PAGE
        return self._render(request, template, query=query, names=names, rows=shown, has_older=has_older)

    def _notice_picture(self, request: Request) -> Response:
        return FileResponse(_kept(notice_picture(self._store.folder, request.path_params["id"])))

    def _camera_picture(self, request: Request) -> Response:
        index = request.path_params["index"]
        if index >= len(self._feeds) or not (latest := self._feeds[index].latest):
            raise HTTPException(404, "This camera has no picture yet.")
        return _jpeg(latest.annotated(), _CAMERA_SIDE)

    def _incident(self, request: Request) -> Response:
        # This is asked before the files are listed, so that a clip which is finished in between is not called lost.
        is_unfinished = request.path_params["id"] in self._unfinished_clips
        incident = self._store.get(request.path_params["id"])
        undone = re.findall(INCIDENT_ID, request.query_params.get("undone", ""))
        values = {"incident": incident, "suppressed": self._store.suppressed(incident.id, _SUPPRESSED_SHOWN)}
        return self._render(request, "incident.html", 200, is_clip_unfinished=is_unfinished, undone=undone, **values)

    def _evidence(self, request: Request) -> Response:
        incident, kind = self._store.get(request.path_params["id"]), request.path_params["kind"]
        path, started, when = _kept(incident.files.get(kind)), incident.started, local_time(incident.started["time"])
        if "position" in started:
            when = f"{PurePath(started['file']).stem} at {clip_time(started['position'], 0)}"
        name = re.sub(r"[^\w+]+", "-", f"{started['camera']} {when} {kind}").strip("-") + path.suffix
        return FileResponse(path, filename=name, content_disposition_type="inline")

    def _thumbnail(self, request: Request) -> Response:
        """The annotated frame, made small for a list. A dismissal whose frame is gone shows its stored look."""
        incident = self._store.get(request.path_params["id"])
        if incident.look and "evidence" not in incident.files:
            return _jpeg(incident.look.pixels, _THUMBNAIL_SIDE)
        return _jpeg(read_image(_kept(incident.files.get("evidence"))), _THUMBNAIL_SIDE)

    def _dismiss(self, request: Request) -> Response:
        return RedirectResponse(f"../{self._store.dismiss(request.path_params['id']).id}", 303)

    def _undo(self, request: Request) -> Response:
        incident = self._store.get(request.path_params["id"])
        lifted = ",".join(self._store.undo_dismissal(incident))
        return RedirectResponse(f"../{incident.id}?undone={lifted}#undone", 303)

    async def _sign_in(self, request: Request) -> Response:
        if request.method != "POST":
            return RedirectResponse("./", 303)
        form = await read_form(request)
        destination = _own_address(form.get("destination", ""))
        response = RedirectResponse(f"./{destination}", 303)
        if await run_in_threadpool(self.access.sign_in, request, form.get("token", ""), response):
            return response
        return self._render(request, "sign_in.html", 401, is_wrong=True, destination=destination)

    def _error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, UnknownIncident):
            return self._render(request, "error.html", 404, message="There is no such incident.")
        if not isinstance(error, HTTPException):
            return self._render(request, "error.html", 500, message=str(error))
        # A form's address cannot be opened after signing in, so its incident is opened instead.
        destination = _address(request).rpartition("/")[0] if request.method == "POST" else _address(request)
        template = "sign_in.html" if error.status_code == 401 else "error.html"
        response = self._render(request, template, error.status_code, message=error.detail, destination=destination)
        response.headers.update(error.headers or {})
        return response

    def _render(self, request: Request, template: str, status: int = 200, **values: object) -> Response:
        if status == 200:  # An error's page may be shown to someone who is not signed in, so it gets none of the state.
            values |= {"feeds": self._feeds, "open_incidents": self._store.open()}
            values["storage_problem"] = self._metrics and self._metrics.storage_problem()
        values |= {"root": _root(request), "key": self.access.form_key(request)}
        return HTMLResponse(self._templates.get_template(template).render(values), status)


def _kept(path: Path | None) -> Path:
    if not path:
        raise HTTPException(404, "This file is no longer kept.")
    return path


def _jpeg(pixels: Pixels, longest_side: int) -> Response:
    small = shrink(pixels, min(longest_side, max(pixels.shape[:2])))
    return Response(encode_jpeg(small, quality=80), media_type="image/jpeg")


def _drop_trailing_slash(request: Request) -> Response:
    path, mark, query = _address(request).partition("?")
    return RedirectResponse(_root(request) + _own_address(path.rstrip("/") + mark + query), 307)


def _root(request: Request) -> str:
    """The page's root, relative to the request's address."""
    depth: int = request.scope["raw_path"].count(b"/") - 1
    return "../" * depth or "./"


def _address(request: Request) -> str:
    """The request's path and query, relative to the page's root."""
    path, query = (request.scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
    return f"{path[1:]}?{query}".removesuffix("?")


def _own_address(address: str) -> str:
    return address if _OWN_ADDRESS.fullmatch(address) else ""
