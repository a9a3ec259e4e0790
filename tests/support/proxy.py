"""A loopback TCP proxy in front of a test's server, to break the way to it without a restart."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from scripts.ports import HOST, Port


def changed(url, *, login=None, port=None, **parts):
    """The URL with another `user:password`, port, or part that `urlsplit` names."""
    split = urlsplit(url)
    login = login or split.netloc.rpartition("@")[0]
    return split._replace(netloc=f"{login}@{split.hostname}:{port or split.port}", **parts).geturl()


class Proxy:
    """`url` is the server's, by way of the proxy. With `tls`, a server's context, it ends TLS there."""

    def __init__(self, url, tls=None):
        self._target, self._tls, self._port = urlsplit(url), tls, Port()
        self.url = changed(url, port=self._port.number)
        self.attempts = 0
        """How many connections have been made to it."""
        self._turning_away = False
        self._replies_pass = asyncio.Event()
        self._links = set()
        self._stalled = set()
        self._last_words = None

    async def __aenter__(self):
        self.restore()
        self._server = await asyncio.start_server(self._accept, HOST, self._port.number, ssl=self._tls)
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        await self.cut()

    async def cut(self):
        """Drop every connection, and each new one until `restore`."""
        self._turning_away = True
        while self._links:
            for link in self._links:
                link.cancel()
            await asyncio.wait(self._links)

    def hold_replies(self):
        """Pass on what clients say, and keep back what the server says until `restore`."""
        self._replies_pass.clear()

    def stall(self):
        """Go silent for good on the connections of the moment, as a firewall that has forgotten them does.

        Neither end hears even that the other has closed. New connections work.
        """
        self._stalled |= self._links

    def stall_at(self, words):
        """Go silent for good on the next connection that carries these bytes, before they arrive."""
        self._last_words = words

    def restore(self):
        self._turning_away = False
        self._replies_pass.set()

    def _accept(self, reader, writer):
        self.attempts += 1
        if self._turning_away:
            writer.transport.abort()
            return
        self._links.add(link := asyncio.create_task(self._link(reader, writer)))
        link.add_done_callback(self._links.discard)
        link.add_done_callback(self._stalled.discard)
        link.add_done_callback(lambda _: writer.transport.abort())

    async def _link(self, from_client, to_client):
        with contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection(self._target.hostname, self._target.port)
            link = asyncio.current_task()
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._pump(link, from_client, to_server))
                    group.create_task(self._pump(link, from_server, to_client, self._replies_pass))
            finally:
                to_server.transport.abort()

    async def _pump(self, link, reader, writer, gate=None):
        with contextlib.closing(writer):
            with contextlib.suppress(OSError):
                while (data := await reader.read(2**16)) and link not in self._stalled:
                    if self._last_words and self._last_words in data:
                        self._last_words = None
                        self._stalled.add(link)
                        break
                    if gate:
                        await gate.wait()
                    writer.write(data)
                    await writer.drain()
            if link in self._stalled:
                await asyncio.Future()
