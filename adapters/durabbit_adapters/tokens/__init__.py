"""The built-in sources of cancellation. Each function here is a `durabbit.ports.token_sources.Link`."""
