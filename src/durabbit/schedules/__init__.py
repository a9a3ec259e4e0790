"""Schedules, which live outside any run: what one stores, and what it does next. Nothing here waits."""
