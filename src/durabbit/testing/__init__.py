"""Tools for testing workflows and adapters."""
