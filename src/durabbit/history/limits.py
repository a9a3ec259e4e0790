"""How large a history may grow."""

CONTINUE_AS_NEW_EVENTS = 10_000
MAX_EVENTS = 500_000
MAX_UNRECEIVED_SIGNALS = 100_000
# Either many can complete within MAX_EVENTS. Cancelling them may take a history past it.
MAX_PENDING_CALLS = 200_000
MAX_OPEN_CHILDREN = 150_000
