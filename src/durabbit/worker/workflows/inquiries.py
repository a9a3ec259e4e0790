"""Answers the reserved queries, by which a process without the code learns what a run or a start takes."""

from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from durabbit.connection.messages import Answer, QueryRequest
from durabbit.connection.routes import Route
from durabbit.definitions.catalog import Catalog
from durabbit.definitions.interfaces import OF_RUN, Arguments, Codecs, Message, Named, Report
from durabbit.history import events as ev
from durabbit.history.failures import failure_of
from durabbit.history.payloads import Codec, Loss
from durabbit.history.payloads.value_types import mistyped
from durabbit.runtime.instance import Instance
from durabbit.runtime.mailbox import QueryHandler

_MOST_NAMES = 100
"""Of each kind that a run has come to, since it may make up any number of them."""
_MESSAGE: Codec[Message | None] = Codec(Message | None, "the message to check")
_REPORT: Codec[Report] = Codec(Report, "the report of what a run takes")


class Inquiries:
    """What one worker's code takes."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._named: dict[str, Named] = {}

    def named(self, name: str) -> Named:
        """The messages of one of the app's workflows or activities, which are searched for once."""
        if name not in self._named:
            workflow = self._catalog.startable(name)
            assert workflow is not None
            self._named[name] = Named(self._catalog, workflow)
        return self._named[name]

    def teach(self, instance: Instance) -> None:
        """Give a run the handler of `OF_RUN`. The types' own checks then run under a query's rules."""
        handler = QueryHandler(partial(self._of_run, instance), _MESSAGE, _REPORT)
        instance.mailbox.queries[OF_RUN] = handler

    def _of_run(self, instance: Instance, message: Message | None) -> Report:
        mailbox, named = instance.mailbox, self.named(instance.started.workflow)
        waiting = [*islice({**mailbox.waiting, **mailbox.polled}, _MOST_NAMES)]
        handled = [*islice(mailbox.updates, _MOST_NAMES)]
        heard = {name: codec for name, codec in (mailbox.polled | mailbox.awaited).items() if codec}
        shown = [*islice(reversed(heard), _MOST_NAMES), *waiting, message.name if message else ""]
        own = {name: heard[name] for name in shown if name in heard and not name.startswith("durabbit.")}
        codecs: Codecs = {
            "signal": named.codecs["signal"] | own,
            "update": named.codecs["update"] | {name: mailbox.updates[name].value for name in handled},
        }
        misfit = None
        if message and (codec := codecs[message.kind].get(message.name)):
            try:
                codec.decode(value := Raw(message.payload.encode()), self._catalog.coding)
                misfit = _mistyped_key(codec.first_loss(value, self._catalog.coding))
            except Exception as error:  # The classes' own checks run here.
                misfit = failure_of(error).message or type(error).__name__
        return Report(named.interface(codecs), misfit, waiting, handled)

    def of_start(self, request: QueryRequest) -> Answer:
        """The answer to `OF_START`."""
        name, misfit = Route.parse(request.route).name, None
        workflow: Any = self._catalog.startable(name)
        try:
            call = msgspec.json.decode(request.value, type=Arguments)
            args = [Raw(each.encode()) for each in call.args]
            kwargs = {key: Raw(each.encode()) for key, each in call.kwargs.items()}
            workflow._request_signature_.decode(args, kwargs, self._catalog.coding)
            misfit = _mistyped_key(
                workflow._request_signature_.first_loss(args, kwargs, self._catalog.coding)
            )
        except Exception as error:
            misfit = failure_of(error).message or type(error).__name__
        return Answer(request.request_id, Raw(ev.encode(Report(self.named(name).interface(), misfit))))


def _mistyped_key(loss: Loss | None) -> str | None:
    gap = loss and next((each for each in loss.gaps if each.unfilled), None)
    return f"{gap.what} does not fit its annotation: {mistyped(gap.key, gap.unfilled)}" if gap else None
