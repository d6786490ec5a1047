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
    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError) as error:
        raise PatchcanaryError(
            f"cannot reach Ray: give --ray local, or a cluster's HOST:PORT ({first_line(error)})"
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def worker_resources(ray: Any, device: str) -> tuple[dict[str, int], int]:
    """What a worker that runs its model on `device` must ask Ray for, and how many such workers the cluster holds."""
    cluster = ray.cluster_resources()
    cpus, gpus = max(int(cluster.get("CPU", 0)), 1), int(cluster.get("GPU", 0))
    if not device.startswith("cuda"):
        return {"num_cpus": 1}, cpus
    if not gpus:
        raise PatchcanaryError("the detector runs on a GPU, but the Ray cluster has none: add --device cpu")
    if device not in ("cuda", "cuda:0"):
        raise PatchcanaryError(f"Ray gives each worker its own GPU: use --device cuda, not {device}")
    return {"num_cpus": 1, "num_gpus": 1}, min(cpus, gpus)
