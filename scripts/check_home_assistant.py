"""Run the real Home Assistant against Mosquitto and `patchcanary watch`, all on loopback.

Home Assistant needs a newer Python than patchcanary does, so give it an environment of its own:

    python3.14 -m venv ha && ha/bin/pip install homeassistant==2026.12.4 \\
        paho-mqtt==2.1.0 aiohasupervisor==0.11.0 PyTurboJPEG==1.8.3 av==19.0.2 numpy==2.3.2
    ha/bin/python scripts/check_home_assistant.py CLEAN.png ATTACKED.png --detector yolov8n.onnx

A mock camera shows the first picture, and then the second, in which a patch hides a person. Further options go to
`watch`. `patchcanary` and `mosquitto` must be on the PATH. The automation is the one in docs/integrations.md.
"""

import asyncio
import io
import json
import logging
import re
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import yaml
from aiohttp import web
from homeassistant import auth, bootstrap, config_entries, core, loader
from homeassistant.components import image
from homeassistant.const import __version__
from homeassistant.setup import async_setup_component
from PIL import Image, ImageChops

DOCS = Path(__file__).parents[1] / "docs" / "integrations.md"
ATTACK, PROBLEM = "binary_sensor.lobby_attack", "binary_sensor.lobby_problem"
EVIDENCE, NOT_RUNNING = "image.lobby_evidence", "binary_sensor.patchcanary_not_running"
PATIENCE_SECONDS = 90


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(*command: object) -> Iterator[None]:
    """Run a program, and kill it at the end with no time to say goodbye."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


class Camera:
    """A snapshot camera that shows its `picture` with a sensor's noise."""

    def __init__(self, picture: str) -> None:
        self.picture, self.port = picture, free_port()

    async def start(self) -> None:
        await (runner := web.ServerRunner(web.Server(self._snapshot))).setup()
        await web.TCPSite(runner, "127.0.0.1", self.port).start()

    async def _snapshot(self, request: web.BaseRequest) -> web.Response:
        picture, jpeg = Image.open(self.picture).convert("RGB"), io.BytesIO()
        noise = Image.effect_noise(picture.size, 2).convert("RGB")
        ImageChops.add(picture, noise, offset=-128).save(jpeg, "JPEG", quality=95)
        return web.Response(body=jpeg.getvalue(), content_type="image/jpeg")


@asynccontextmanager
async def home_assistant(folder: str, broker_port: int, alerts: list[str]) -> AsyncIterator[core.HomeAssistant]:
    """Home Assistant with only MQTT and automations, so that it contacts nothing else. `alerts` gets notifications."""
    Path(folder, "configuration.yaml").touch()
    hass = core.HomeAssistant(folder)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    automation = yaml.safe_load(re.search(r"```yaml\n(triggers:.*?)```", DOCS.read_text(), re.DOTALL)[1])
    config = {"automation": [automation], "http": {"server_host": "127.0.0.1", "server_port": free_port()}}
    hass.config_entries = config_entries.ConfigEntries(hass, config)
    await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    # Home Assistant would prefer stored HTTP settings to ours, and would ask the system for a route to the internet.
    Path(folder, ".storage", "http").unlink(missing_ok=True)
    with mock.patch("homeassistant.components.http.async_get_source_ip", return_value="127.0.0.1"):
        for component in ("homeassistant", "http", "automation", "mqtt"):
            assert await async_setup_component(hass, component, config), component
    hass.services.async_register("notify", "notify", lambda call: alerts.append(call.data["message"]))
    await hass.async_start()
    try:
        if not hass.config_entries.async_entries("mqtt"):
            form = await hass.config_entries.flow.async_init("mqtt", context={"source": "user"})
            answers = {"broker": "127.0.0.1", "port": broker_port}
            answers |= {"other_settings": {"set_client_cert": False, "set_ca_cert": "off"}}
            await hass.config_entries.flow.async_configure(form["flow_id"], answers)
        yield hass
    finally:
        await hass.async_stop()


async def expect(what: str, observe: Callable[[], object], wanted: object) -> None:
    for _ in range(10 * PATIENCE_SECONDS):
        if observe() == wanted:
            print(f"ok: {what}", flush=True)
            return
        await asyncio.sleep(0.1)
    raise AssertionError(f"{what}: expected {wanted}, and saw {observe()}")


def states(hass: core.HomeAssistant, *entities: str) -> Callable[[], list[str | None]]:
    return lambda: [state and state.state for state in map(hass.states.get, entities)]


async def check(folder: str, clean: str, attacked: str, *options: str) -> None:
    camera, port, alerts = Camera(clean), free_port(), list[str]()
    await camera.start()
    Path(folder, "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nlog_dest none\n")

    def watch(*cameras: str) -> AbstractContextManager[None]:
        tables = (f'[cameras.{json.dumps(name)}]\nsource = "http://127.0.0.1:{camera.port}"\n' for name in cameras)
        (path := Path(folder, "cameras.toml")).write_text(f'mqtt = "mqtt://127.0.0.1:{port}"\n{"".join(tables)}')
        return running("patchcanary", "watch", path, "--home-assistant", "--out", Path(folder, "out"), *options)

    with running("mosquitto", "-c", Path(folder, "mosquitto.conf")):
        with watch("lobby"):
            async with home_assistant(folder, port, alerts) as hass:
                await expect("a clean camera", states(hass, ATTACK, PROBLEM, NOT_RUNNING), ["off", "off", "off"])
                await expect("its status", lambda: hass.states.get(PROBLEM).attributes["status"], "clean")
                camera.picture = attacked
                await expect("an attack", states(hass, ATTACK), ["on"])
                await expect("the automation's message", lambda: alerts[:1], ["lobby Attack: on"])
                await expect("the evidence", lambda: "taken" in hass.states.get(EVIDENCE).attributes, True)
                await expect("its arrival", lambda: hass.states.get(EVIDENCE).state != "unknown", True)
                picture = Image.open(io.BytesIO((await image.async_get_image(hass, EVIDENCE)).content))
                await expect("its picture", lambda: picture.size, Image.open(attacked).size)
                taken, camera.picture = hass.states.get(EVIDENCE).attributes["taken"], clean
                await expect("the attack's end", states(hass, ATTACK), ["off"])
            alerts.clear()
            async with home_assistant(folder, port, alerts) as hass:
                await expect("a restart", states(hass, ATTACK, PROBLEM, NOT_RUNNING), ["off", "off", "off"])
                await expect("the evidence's time", lambda: hass.states.get(EVIDENCE).attributes.get("taken"), taken)
                await expect("no alert from the restart", lambda: alerts, [])
        async with home_assistant(folder, port, alerts) as hass:
            await expect("a kill", states(hass, ATTACK, PROBLEM, NOT_RUNNING), ["unavailable", "unavailable", "on"])
            await expect("its alert", lambda: "patchcanary Not running: on" in alerts, True)
            with watch("Entrée/#1"):
                await expect("a name with odd letters", states(hass, "binary_sensor.entree_1_attack"), ["off"])
                await expect("a removed camera", states(hass, ATTACK, PROBLEM, EVIDENCE), [None, None, None])
        logging.disable()  # A stopped Home Assistant stays connected, and would report the broker's end.
    print(f"Home Assistant {__version__} passed.")


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    with TemporaryDirectory() as scratch:
        asyncio.run(check(scratch, *sys.argv[1:]))
