"""The page: cameras, incidents with their evidence, and dismissal."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops.pixels import encode_jpeg
from patchcanary.watch.camera import CameraState
from patchcanary.watch.metrics import Metrics
from patchcanary.watch.store.database import StoreError
from patchcanary.watch.store.incidents import Incident, IncidentStore
from patchcanary.watch.web.access import Access
from patchcanary.watch.web.monitoring import monitoring_routes
from patchcanary.watch.wording import local_time

_HERE = Path(__file__).parent
_INCIDENTS_ON_A_PAGE, _SUPPRESSED_SHOWN = 12, 50


def page_app(
    cameras: Sequence[CameraState], store: IncidentStore, metrics: Metrics, token: str, *, open_metrics: bool
) -> Starlette:
    """The whole site. With `open_metrics`, `/metrics` and `/health` answer in full without the token."""
    access = Access(token)
    views = _Views(cameras, store, access)
    routes: list[BaseRoute] = [
        Route("/", views.overview),
        Route("/cameras/{index:int}.jpg", views.camera_picture),
        Route("/incidents/{id}", views.incident),
        Route("/incidents/{id}/dismiss", views.dismiss, methods=["POST"]),
        Route("/incidents/{id}/undo", views.undo, methods=["POST"]),
        Route("/evidence/{id}/{kind}", views.evidence),
        Route("/sign-in", views.sign_in, methods=["GET", "POST"]),
        Route("/sign-out", views.sign_out, methods=["POST"]),
        Mount("/static", StaticFiles(directory=_HERE / "static")),
        *monitoring_routes(metrics, lambda request: open_metrics or access.is_allowed(request)),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((HTTPException, PatchcanaryError), views.error)
    return Starlette(routes=routes, middleware=access.middleware(), exception_handlers=handlers)


class _Views:
    """All links are relative, so that a reverse proxy can serve the page under any path."""

    def __init__(self, cameras: Sequence[CameraState], store: IncidentStore, access: Access) -> None:
        self._cameras, self._store, self._access = cameras, store, access
        self._templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_HERE / "templates"), autoescape=True)
        self._templates.filters |= {"local_time": local_time, "digest": _digest}

    def overview(self, request: Request) -> Response:
        self._access.require(request)
        before = request.query_params.get("before", "")
        number = int(before) if before.isdecimal() and len(before) < 16 else None
        incidents = self._store.newest(_INCIDENTS_ON_A_PAGE + 1, before=number)
        shown, has_older = incidents[:_INCIDENTS_ON_A_PAGE], len(incidents) > _INCIDENTS_ON_A_PAGE
        values: dict[str, Any] = {
            "cameras": self._cameras,
            "incidents": shown,
            "has_older": has_older,
            "before": number,
        }
        return self._render(request, "overview.html", **values)

    def camera_picture(self, request: Request) -> Response:
        self._access.require(request)
        index = request.path_params["index"]
        picture = self._cameras[index].latest_picture() if index < len(self._cameras) else None
        if picture is None:
            raise HTTPException(404, "This camera has no picture yet.")
        return Response(encode_jpeg(picture, quality=80), media_type="image/jpeg")

    def incident(self, request: Request) -> Response:
        self._access.require(request)
        incident = self._find(request)
        suppressed = self._store.suppressed(incident.id, _SUPPRESSED_SHOWN)
        return self._render(request, "incident.html", incident=incident, suppressed=suppressed)

    def evidence(self, request: Request) -> Response:
        self._access.require(request)
        if not (path := self._find(request).files.get(request.path_params["kind"])):
            raise HTTPException(404, "This file is no longer kept.")
        return FileResponse(path, filename=path.name, content_disposition_type="inline")

    async def dismiss(self, request: Request) -> Response:
        return await self._review(request, self._store.dismiss)

    async def undo(self, request: Request) -> Response:
        return await self._review(request, self._store.undo_dismissal)

    async def sign_in(self, request: Request) -> Response:
        if request.method != "POST" or await self._access.sign_in(request):
            return RedirectResponse("./", 303)
        return self._render(request, "sign_in.html", 401, is_wrong=True)

    async def sign_out(self, request: Request) -> Response:
        await self._access.require_for_action(request)
        request.session.clear()
        return RedirectResponse("./", 303)

    def error(self, request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return self._render(request, "error.html", 500, message=str(error))
        template = "sign_in.html" if error.status_code == 401 else "error.html"
        response = self._render(request, template, error.status_code, message=error.detail)
        response.headers.update(error.headers or {})
        return response

    async def _review(self, request: Request, action: Callable[[str], Incident]) -> Response:
        await self._access.require_for_action(request)
        incident = await run_in_threadpool(lambda: action(self._find(request).id))
        return RedirectResponse(f"../{incident.id}", 303)

    def _find(self, request: Request) -> Incident:
        try:
            return self._store.get(request.path_params["id"])
        except StoreError:
            raise
        except PatchcanaryError:
            raise HTTPException(404, "There is no such incident.") from None

    def _render(self, request: Request, template: str, status: int = 200, **values: object) -> Response:
        root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
        text = self._templates.get_template(template).render(root=root, key=request.session.get("key"), **values)
        return HTMLResponse(text, status)


def _digest(value: object) -> str:
    """Tells the page's script whether a part has changed."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
