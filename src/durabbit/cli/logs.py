"""Log lines on stderr."""

import logging

from durabbit.cli import text


class _Formatter(logging.Formatter):
    """Only a record's own first line starts at the margin, so no text can forge a record."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname:<7} {record.name}: {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        if record.stack_info:
            lines += record.stack_info.split("\n")
        return "\n    ".join(text.escaped(text.without_passwords(line)) for line in lines)


def log_to_stderr(level: int) -> None:
    """Does nothing if the app's module has set up logging itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=level, handlers=[handler])
