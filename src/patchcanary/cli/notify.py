"""`patchcanary notify-test`."""

from typing import Annotated

from typer import Argument, Exit

from patchcanary.cli.options import DetectorOptions
from patchcanary.cli.terminal import tell
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS


def notify_test(
    targets: Annotated[
        list[str], Argument(metavar="APPRISE_URL...|CONFIG.toml", help="Addresses, or a `watch` file with `notify`.")
    ],
) -> None:
    """Send a test message with a picture to each phone that `watch` would alert."""
    from patchcanary.watch.sinks.delivery import Phone

    has_failed = False
    for number, address in enumerate(_addresses(targets), 1):
        try:
            Phone(address).send("patchcanary: a test", "Alerts arrive here, with a picture.", ASSETS / "person.jpg")
            print(f"Address {number}: sent.")
        except PatchcanaryError as error:
            tell(f"error: address {number}: {error}")
            has_failed = True
    raise Exit(2 if has_failed else 0)


def _addresses(targets: list[str]) -> list[str]:
    from patchcanary.watch.config import phone_address, read_config

    if "://" not in targets[0] and targets[0].lower().endswith(".toml"):
        if not (addresses := read_config(targets, {}, DetectorOptions).notify):
            raise PatchcanaryError(f'{targets[0]} has no address: add notify = ["APPRISE_URL"]')
        return addresses
    try:
        return [phone_address(target) for target in targets]
    except ValueError as error:
        raise PatchcanaryError(f"an address {error}") from None
