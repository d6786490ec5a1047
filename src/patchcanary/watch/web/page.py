"""The page: cameras, incidents with their evidence, and dismissal."""

import io
import re
from collections.abc import Container, Sequence
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any

import jinja2
from PIL import Image
from pydantic import AwareDatetime, BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops.pixels import encode_jpeg
from patchcanary.watch.feed import Feed
from patchcanary.watch.store import browsing
from patchcanary.watch.store.database import StoreError
from patchcanary.watch.store.incidents import Incident, IncidentStore
from patchcanary.watch.store.log import INCIDENT_ID
from patchcanary.watch.web.access import Access, ProtectiveHeaders, read_form
from patchcanary.watch.web.metrics import Metrics
from patchcanary.watch.web.monitoring import monitoring_routes
from patchcanary.watch.wording import local_time

_HERE = Path(__file__).parent
_INCIDENTS_ON_A_PAGE, _SUPPRESSED_SHOWN, _THUMBNAIL_SIDE = 30, 50, 320
_OWN_ADDRESS = re.compile(r"([\w-]+(/[\w-]+)*)?(\?.*)?")
"""An address below the page's root. It can name no other host, and cannot climb out of a proxy's path."""


def page_app(
    cameras: Sequence[Feed],
    store: IncidentStore,
    metrics: Metrics,
    token: str,
    *,
    open_metrics: bool,
    unfinished: Container[str] = (),
) -> Starlette:
    """The whole site. With `open_metrics`, `/metrics` and `/health` answer in full without the token.

    `unfinished` holds, at any time, the ids of the incidents whose clip is still being written.
    """
    access = Access(token, store.folder)
    views = _Views(cameras, store, metrics, access, unfinished)
    routes: list[BaseRoute] = [
        Route("/", views.overview),
        Route("/cameras/{index:int}.jpg", views.camera_picture),
        Route("/dismissals", views.dismissals),
        Route("/incidents/{id}", views.incident),
        Route("/incidents/{id}/dismiss", views.dismiss, methods=["POST"]),
        Route("/incidents/{id}/undo", views.undo, methods=["POST"]),
        Route("/evidence/{id}/thumbnail", views.thumbnail),
        Route("/evidence/{id}/{kind}", views.evidence),
        Route("/sign-in", views.sign_in, methods=["GET", "POST"]),
        Route("/sign-out", views.sign_out, methods=["POST"]),
        Mount("/static", StaticFiles(directory=_HERE / "static")),
        *monitoring_routes(metrics, lambda request: open_metrics or access.is_allowed(request)),
        Route("/{address:path}/", _drop_trailing_slash, methods=["GET", "POST"]),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((HTTPException, PatchcanaryError), views.error)
    app = Starlette(routes=routes, middleware=[Middleware(ProtectiveHeaders)], exception_handlers=handlers)
    # Starlette's own redirects are absolute, so they would lead out of a proxy's path.
    app.router.redirect_slashes = False
    return app


class _Filter(BaseModel):
    """Which of the earlier incidents to list, from the address's query."""

    camera: str | None = None
    day: Annotated[date, Field(gt=date(1970, 1, 1), lt=date(3000, 1, 1))] | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    before: float | None = None
    """An incident's `number`. As a float it cannot be too large for SQLite."""

    @property
    def period(self) -> browsing.Period | None:
        """The day's start and end: in the browser's time zone if its script sent them, or else in this machine's."""
        if self.since and self.until:
            return self.since, self.until
        if self.day is None:
            return None
        midnight = datetime.combine(self.day, time())
        return midnight.astimezone(UTC), (midnight + timedelta(days=1)).astimezone(UTC)


class _Views:
    """All links are relative, so that a reverse proxy can serve the page under any path."""

    def __init__(
        self,
        cameras: Sequence[Feed],
        store: IncidentStore,
        metrics: Metrics,
        access: Access,
        unfinished_clips: Container[str],
    ) -> None:
        self._cameras, self._store, self._metrics, self._access = cameras, store, metrics, access
        self._unfinished_clips = unfinished_clips
        self._templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_HERE / "templates"), autoescape=True)
        self._templates.filters["local_time"] = local_time

    def overview(self, request: Request) -> Response:
        self._access.require(request)
        query = {key: value for key, value in request.query_params.items() if value and key in _Filter.model_fields}
        try:
            chosen = _Filter.model_validate(query)
        except ValidationError as error:
            problem = error.errors()[0]
            raise HTTPException(400, f"The address has a wrong {problem['loc'][0]!r}. {problem['msg']}.") from None
        incidents = browsing.earlier_incidents(
            self._store, _INCIDENTS_ON_A_PAGE + 1, camera=chosen.camera, period=chosen.period, before=chosen.before
        )
        return self._render_signed_in(
            request,
            "overview.html",
            cameras=self._cameras,
            names=browsing.camera_names(self._store) | {camera.name for camera in self._cameras},
            query=query,
            incidents=incidents[:_INCIDENTS_ON_A_PAGE],
            has_older=len(incidents) > _INCIDENTS_ON_A_PAGE,
        )

    def camera_picture(self, request: Request) -> Response:
        self._access.require(request)
        index = request.path_params["index"]
        picture = self._cameras[index].latest_picture() if index < len(self._cameras) else None
        if picture is None:
            raise HTTPException(404, "This camera has no picture yet.")
        return Response(encode_jpeg(picture, quality=80), media_type="image/jpeg")

    def dismissals(self, request: Request) -> Response:
        self._access.require(request)
        return self._render_signed_in(request, "dismissals.html", incidents=browsing.dismissals_in_force(self._store))

    def incident(self, request: Request) -> Response:
        self._access.require(request)
        # This is asked before the files are listed, so that a clip which is finished in between is not called lost.
        is_clip_unfinished = request.path_params["id"] in self._unfinished_clips
        incident = self._find(request)
        return self._render_signed_in(
            request,
            "incident.html",
            incident=incident,
            is_clip_unfinished=is_clip_unfinished,
            undone=re.findall(INCIDENT_ID, request.query_params.get("undone", "")),
            suppressed=self._store.suppressed(incident.id, _SUPPRESSED_SHOWN),
        )

    def evidence(self, request: Request) -> Response:
        self._access.require(request)
        incident, kind = self._find(request), request.path_params["kind"]
        if not (path := incident.files.get(kind)):
            raise HTTPException(404, "This file is no longer kept.")
        words = f"{incident.started['camera']} {local_time(incident.started['time'])} {kind}"
        name = re.sub(r"[^\w+]+", "-", words).strip("-") + path.suffix
        return FileResponse(path, filename=name, content_disposition_type="inline")

    def thumbnail(self, request: Request) -> Response:
        """The annotated frame, made small for a list. A dismissal whose frame is gone shows its stored look."""
        self._access.require(request)
        incident = self._find(request)
        if path := incident.files.get("evidence"):
            return Response(_thumbnail(path), media_type="image/jpeg")
        for dismissal in self._store.dismissals(incident.started["camera"]):
            if dismissal.incident == incident.id:
                return Response(encode_jpeg(dismissal.look.pixels), media_type="image/jpeg")
        raise HTTPException(404, "This file is no longer kept.")

    async def dismiss(self, request: Request) -> Response:
        await self._access.require_for_action(request)
        incident = await run_in_threadpool(lambda: self._store.dismiss(self._find(request).id))
        return RedirectResponse(f"../{incident.id}", 303)

    async def undo(self, request: Request) -> Response:
        await self._access.require_for_action(request)
        return await run_in_threadpool(self._undo, request)

    async def sign_in(self, request: Request) -> Response:
        if request.method != "POST":
            return RedirectResponse("./", 303)
        form = await read_form(request)
        destination = _own_address(form.get("destination", ""))
        response = RedirectResponse(f"./{destination}", 303)
        if await run_in_threadpool(self._access.sign_in, request, form.get("token", ""), response):
            return response
        return self._render(request, "sign_in.html", 401, is_wrong=True, destination=destination)

    async def sign_out(self, request: Request) -> Response:
        await self._access.require_for_action(request)
        response = RedirectResponse("./", 303)
        await run_in_threadpool(self._access.sign_out, request, response)
        return response

    def error(self, request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return self._render(request, "error.html", 500, message=str(error))
        if error.status_code == 401:
            # A form's address cannot be opened after signing in, so its incident is opened instead.
            destination = _address(request).rpartition("/")[0] if request.method == "POST" else _address(request)
            response = self._render(request, "sign_in.html", 401, destination=destination)
        else:
            response = self._render(request, "error.html", error.status_code, message=error.detail)
        response.headers.update(error.headers or {})
        return response

    def _undo(self, request: Request) -> Response:
        """The next page is told every dismissal that was lifted, since several may have covered the same thing."""
        before = self._store.dismissed_ids()
        incident = self._store.undo_dismissal(self._find(request).id)
        lifted = ",".join(sorted(before - self._store.dismissed_ids()))
        return RedirectResponse(f"../{incident.id}?undone={lifted}#undone", 303)

    def _find(self, request: Request) -> Incident:
        try:
            return self._store.get(request.path_params["id"])
        except StoreError:
            raise
        except PatchcanaryError:
            raise HTTPException(404, "There is no such incident.") from None

    def _render_signed_in(self, request: Request, template: str, **values: object) -> Response:
        values["open_incidents"] = browsing.open_incidents(self._store)
        values["storage_problem"] = self._metrics.health().get("storage")
        return self._render(request, template, 200, **values)

    def _render(self, request: Request, template: str, status: int, **values: object) -> Response:
        values |= {"root": _root(request), "key": self._access.form_key(request)}
        return HTMLResponse(self._templates.get_template(template).render(values), status)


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


def _thumbnail(path: Path) -> bytes:
    content = io.BytesIO()
    try:
        with Image.open(path) as picture:
            picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), reducing_gap=1)
            picture.save(content, "JPEG")
    except OSError:
        raise HTTPException(404, "This picture cannot be read.") from None
    return content.getvalue()
