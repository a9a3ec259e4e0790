"""A Django project in one file, whose orders commit together with their workflows.

Its database is the PostgreSQL in DURABBIT_STORE. Make its table with `python django_shop.py`, and serve it
with `gunicorn django_shop:application`.
"""

import os
import secrets
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models, transaction
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST
from flows import app, fulfil, paid

store = urlsplit(os.environ["DURABBIT_STORE"])
settings.configure(
    SECRET_KEY=secrets.token_hex(),
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    ROOT_URLCONF=__name__,
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": store.path[1:],
            "USER": store.username,
            "PASSWORD": unquote(store.password or ""),
            "HOST": store.hostname,
            "PORT": store.port,
        }
    },
)
application = get_wsgi_application()

# One for all threads. Each process connects when it first uses it.
client = app.connect_sync(timeout=20)


class Order(models.Model):
    item = models.TextField()

    class Meta:
        app_label = "webshop"


@require_POST
def place_order(request: HttpRequest, item: str) -> JsonResponse:
    with transaction.atomic():
        order = Order.objects.create(item=item)
        client.within(connection).start(fulfil.options(id=f"order-{order.pk}"), item)
        if item == "unicorn":  # Neither the row nor the run will ever be seen.
            transaction.set_rollback(True)
            return JsonResponse({"detail": "sold out"}, status=409)
    return JsonResponse({"id": order.pk})


@require_POST
def pay(request: HttpRequest, id: int, cents: int) -> JsonResponse:
    run = client.get(f"order-{get_object_or_404(Order, pk=id).pk}", fulfil)
    run.signal(paid, cents, key="payment")
    return JsonResponse({"result": run.result()})


urlpatterns = [path("orders/<int:id>/payment/<int:cents>", pay), path("orders/<str:item>", place_order)]

if __name__ == "__main__":
    with connection.schema_editor() as editor:
        editor.create_model(Order)
