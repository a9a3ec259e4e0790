"""Replay: runs a workflow's code against its events. It does no I/O and reads no clock."""
