"""The Celery app that the team has. No step changes it, or its workers.

celery -A examples.from_celery.tasks worker
"""

import os

from celery import Celery, chain

QUEUE = os.environ.get("SHOP_QUEUE", "celery")

celery = Celery("shop", broker=os.environ["CELERY_BROKER_URL"], backend="rpc://")
celery.conf.task_default_queue = QUEUE


class CardDeclined(Exception):
    pass


@celery.task(name="shop.reserve")
def reserve(order: dict) -> dict:
    print(f"reserved {order['id']}")
    return order | {"shelf": "A7"}


@celery.task(name="shop.charge")
def charge(order: dict) -> dict:
    if order["card"] == "expired":
        raise CardDeclined("the card has expired")
    print(f"charged {order['id']}")
    return order | {"paid": True}


@celery.task(name="shop.ship")
def ship(order: dict) -> str:
    print(f"shipped {order['id']}")
    return f"parcel from {order['shelf']}"


@celery.task(name="shop.release", ignore_result=True)
def release(order: dict) -> None:
    print(f"released {order['id']}")


def place_order(order: dict) -> str:
    return chain(reserve.s(order), charge.s(), ship.s()).delay().get(timeout=60)
