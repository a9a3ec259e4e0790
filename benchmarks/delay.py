"""A loopback proxy that makes a server seem far away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import urlsplit


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    loop, under_way = asyncio.get_running_loop(), asyncio.Queue[tuple[float, bytes]]()

    async def deliver() -> None:
        with contextlib.closing(writer):
            while (sent := await under_way.get())[1]:
                await asyncio.sleep(sent[0] + seconds - loop.time())
                writer.write(sent[1])

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await reader.read(2**18):
            under_way.put_nowait((loop.time(), data))
    under_way.put_nowait((0, b""))
    await asyncio.gather(delivering, return_exceptions=True)


@contextlib.asynccontextmanager
async def delayed(url: str, round_trip: float) -> AsyncIterator[str]:
    """Yields the URL by way of the proxy."""
    parts = urlsplit(url)

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(parts.hostname, parts.port)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(
                _relay(from_client, to_server, round_trip / 2), _relay(from_server, to_client, round_trip / 2)
            )

    with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
        port = server.sockets[0].getsockname()[1]
        yield parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@127.0.0.1:{port}").geturl()
