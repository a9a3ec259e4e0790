"""Finds what is wrong with a run, or will be, and says what to do about it."""
