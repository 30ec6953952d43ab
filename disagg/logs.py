"""One layout for the log lines of every process."""

import logging
import sys

CLEAR_LINE = "\r\x1b[K"


def start_logging(level: str, process: str) -> None:
    prefix = CLEAR_LINE if sys.stderr.isatty() else ""  # a log line replaces the progress line
    logging.basicConfig(format=f"{prefix}%(asctime)s {process} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("baton", "engine", "disagg", "server"):
        logging.getLogger(package).setLevel(level.upper())
