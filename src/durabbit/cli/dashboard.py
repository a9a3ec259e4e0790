"""`durabbit dashboard`."""

import os
import signal
import socket
from typing import Annotated

import typer

from durabbit.cli import text
from durabbit.cli.target import Target, targeted
from durabbit.client.client import Client
from durabbit.errors import ConfigurationError

commands = typer.Typer()

_PASSWORD = "DURABBIT_DASHBOARD_PASSWORD"
_GRACE_SECONDS = 2


@commands.command()
@targeted
def dashboard(
    target: Target,
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 takes a free one.")] = 8321,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help=f"Any but loopback needs {_PASSWORD} or --allow-anonymous.")
    ] = "127.0.0.1",
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve other machines with no password.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that browsers use. May be repeated.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Take no changes.")] = False,
    trace_url: Annotated[
        str | None, typer.Option(metavar="URL", help="A trace's page, with {trace_id} in its place.")
    ] = None,
) -> None:
    """Serve the dashboard until SIGTERM or SIGINT."""
    # These need the `dashboard` extra, and the first says so.
    from durabbit.dashboard import Dashboard  # isort: skip
    import uvicorn

    from durabbit.dashboard.guard import Policy

    host, password = host.strip().strip("[]"), os.environ.get(_PASSWORD) or None
    family, address = _resolve(host, port)
    hosts = [*(allow_host or ()), host]
    if not Policy.of(read_only, password, allow_anonymous, hosts).admits(address):
        raise ConfigurationError(
            f"{host} is not loopback, so others could read and steer every run. "
            f"Set {_PASSWORD}, or pass --allow-anonymous if something else guards this port."
        )

    async def serve(client: Client) -> None:
        site = Dashboard(
            client,
            read_only=read_only,
            password=password,
            allow_anonymous=allow_anonymous,
            allowed_hosts=hosts,
            trace_url=trace_url,
        )
        server = uvicorn.Server(
            uvicorn.Config(
                site, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_GRACE_SECONDS
            )
        )
        # Uvicorn raises the signal again when it has stopped, which would end us before the client closes.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        with _listen(family, address, port) as listener:
            shown = f"[{host}]" if ":" in host else host
            text.tell(f"the dashboard is ready at http://{shown}:{listener.getsockname()[1]}/")
            await server.serve([listener])

    target.run(serve)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """IPv4 if the name has both."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"--host {host!r} is no address: {error}") from None
    return family, str(address[0])


def _listen(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        raise ConfigurationError(
            f"the dashboard cannot listen on port {port} of {address}: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --host."
        ) from None
