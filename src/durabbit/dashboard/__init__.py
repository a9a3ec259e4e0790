"""The dashboard, as an ASGI app."""

from importlib.util import find_spec

from durabbit.errors import ConfigurationError

if _missing := [name for name in ("jinja2", "starlette", "uvicorn") if find_spec(name) is None]:
    raise ConfigurationError(
        f"the dashboard needs {', '.join(_missing)}. Install durabbit with its `dashboard` extra: "
        "pip install '.[dashboard]' in a clone."
    )

from durabbit.dashboard.asgi import Dashboard

__all__ = ["Dashboard"]
