"""Starts, steers and reads runs from outside."""
