"""`patchcanary serve`."""

import asyncio
from typing import Annotated

from typer import Argument, Option

from patchcanary.cli import options
from patchcanary.cli.options import DetectorOptions, with_detector
from patchcanary.cli.terminal import tell
from patchcanary.core.errors import PatchcanaryError, import_extra


@with_detector
def serve(
    model: DetectorOptions,
    endpoint: Annotated[str, Argument(help="ipc://PATH or tcp://HOST:PORT.")] = "tcp://127.0.0.1:5555",
    guard: options.GuardPath = None,
    deadline: Annotated[float, Option(metavar="SECONDS", help="Then answer with the detector's own boxes.")] = 0.17,
    thorough: Annotated[bool, Option("--thorough", help="Examine every suspect, as scan does. Slower.")] = False,
    allow_remote: Annotated[bool, Option("--allow-remote", help="Listen beyond loopback, with no login.")] = False,
    checks: options.Checks = None,
    protect: options.Protect = None,
    false_alarms: options.FalseAlarms = None,
    seed: options.OptionalSeed = None,
) -> None:
    """Be a guarded detector for Frigate's ZMQ plug-in. The confidence defaults to 0.7, and the size to the crops'."""
    from patchcanary.serve import CropChecker, Server, checked_endpoint, screening, with_frigates_defaults

    if not 0 < deadline <= 3600:
        raise PatchcanaryError("--deadline must be above 0 and at most 3600 seconds")
    endpoint = checked_endpoint(endpoint, allow_remote=allow_remote)
    import_extra("zmq", "zmq")
    settings = {"checks": checks, "protect": protect, "false_alarms": false_alarms, "seed": seed}
    loaded = model.load_guard(guard, with_frigates_defaults, **settings)
    follows_crops = model.size is None and not loaded.detector.fixed_shape
    server = Server(CropChecker(loaded if thorough else screening(loaded), model.load(), deadline, follows_crops))
    asyncio.run(server.run_until_signal(endpoint))
    tell(server.totals())
