"""Gives an activity process the Django that its worker has. It imports Django only where the worker has."""

import importlib
import sys

from msgspec import Struct


class DjangoSetup(Struct):
    """What a settings module does not say. A test runner changes the databases and the mail in memory."""

    has_settings_module: bool
    databases: dict[str, str]
    """The name of each, by its alias."""
    email_backend: str

    def before_import(self) -> None:
        """Set Django up, as `manage.py` or a server may have done for the worker."""
        if self.has_settings_module:
            importlib.import_module("django").setup()

    def after_import(self) -> None:
        """Use the worker's databases and mail, so that a test does not reach the real ones."""
        if (here := current()) is None or here == self:
            return
        settings = sys.modules["django.conf"].settings
        importlib.import_module("django.db").connections.close_all()
        settings.EMAIL_BACKEND = self.email_backend
        for alias in here.databases.keys() & self.databases.keys():
            settings.DATABASES[alias]["NAME"] = self.databases[alias]


def current() -> DjangoSetup | None:
    """This process's, if Django has been set up."""
    registry = getattr(sys.modules.get("django.apps"), "apps", None)
    if not (registry and registry.ready):
        return None
    settings = sys.modules["django.conf"].settings
    names = {alias: str(each["NAME"]) for alias, each in settings.DATABASES.items() if each.get("NAME")}
    return DjangoSetup(bool(settings.SETTINGS_MODULE), names, settings.EMAIL_BACKEND)
