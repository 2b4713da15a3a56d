"""A scheduler that someone else started."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from distributed import Client, Security

import mizzle
from mizzle.errors import listing
from mizzle.execution.clusters.settings import ClusterError, ClusterSettings

logger = logging.getLogger("mizzle")


@contextlib.contextmanager
def join(settings: ClusterSettings) -> Iterator[Client]:
    """The scheduler and its workers run on afterwards."""
    security = _read_credentials(settings)
    file = settings.scheduler_file
    address = _read_address(file, settings.timeout) if file else str(settings.address)
    if "://" not in address:
        address = f"{'tls' if security.require_encryption else 'tcp'}://{address}"
    if address.startswith("tls://") and not security.get_tls_config_for_role("client")["cert"]:
        raise ClusterError(f"{address} uses TLS: give its tls_ca_file, tls_cert and tls_key.")
    try:
        client = Client(address, security=security, timeout=settings.timeout, set_as_default=False)
    except (OSError, RuntimeError, ValueError) as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise ClusterError(f"Cannot reach a dask scheduler at {address}: {error}{cause}") from None
    with client:
        _check_workers(client)
        yield client


def _read_credentials(settings: ClusterSettings) -> Security:
    """Without any, those of dask's own configuration."""
    files = {
        "tls_ca_file": settings.tls_ca_file,
        "tls_client_cert": settings.tls_cert,
        "tls_client_key": settings.tls_key,
    }
    given = {name: str(path) for name, path in files.items() if path}
    if not given:
        return Security()
    security = Security(require_encryption=True, **given)
    try:
        security.get_connection_args("client")
    except OSError as error:
        missing = [path for path in given.values() if not Path(path).is_file()]
        raise ClusterError(
            f"Cannot read the TLS credentials in {listing(missing or given.values())}: {error}"
        ) from None
    return security


def _read_address(file: Path, timeout: float) -> str:
    """A scheduler that is still starting has yet to write it."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return str(json.loads(file.read_bytes())["address"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"After {timeout:g} s, {file} holds no scheduler's address: {error}"
                ) from None
        time.sleep(0.1)


def _check_workers(client: Client) -> None:
    # Nested, so that it travels by value to workers that lack mizzle.
    def installed() -> str:
        try:
            return f"mizzle {__import__('mizzle').__version__}"
        except ImportError:
            return "no mizzle"

    found = client.run(installed)
    if not found:
        logger.warning("The scheduler has no workers yet. The run will wait for some.")
    wrong = {name: has for name, has in found.items() if has != f"mizzle {mizzle.__version__}"}
    if wrong:
        faults = listing((f"{name} has {has}" for name, has in wrong.items()), limit=3)
        raise ClusterError(f"Every worker needs mizzle {mizzle.__version__}, but {faults}.")
