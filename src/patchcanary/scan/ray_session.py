"""A connection to Ray."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from patchcanary.core.errors import PatchcanaryError, first_line, import_extra


@contextmanager
def ray_session(address: str) -> Iterator[Any]:
    """The `ray` module, joined to the cluster at `address`, or with "local" to a new one that listens on loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError) as error:
        raise PatchcanaryError(
            f"cannot reach Ray: give --ray local, or a cluster's HOST:PORT ({first_line(error)})"
        ) from error
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        yield ray
    finally:
        ray.shutdown()
