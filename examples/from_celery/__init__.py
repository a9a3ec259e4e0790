"""A Celery chain becomes a durable workflow, one module a step. docs/celery.md is the guide."""
