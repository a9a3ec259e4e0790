"""Stores and transports. The core finds them through entry points, as it would a third party's."""
