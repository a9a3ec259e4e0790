"""The app of a seed's processes."""

import durabbit
from tests.simulation import desks, orders, shipments, tills, workflows

definitions = durabbit.App("proof")
"""What a seed does depends on their order, so that must not be the order of their import."""
for part in (workflows, desks, tills, orders):
    definitions.include(part.definitions)


def app_of(ledger, version=None):
    """Only a seed that deploys has a `version` of the shipments."""
    app = workflows.app_writing_to(ledger)
    app.include(definitions)
    if version is not None:
        app.include(shipments.definitions(version))
    return app
