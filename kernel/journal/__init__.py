"""The journal port and its built-in stores."""

from .jsonl import JsonlJournal, Problem, Repaired, Report, check, repair
from .memory import MemoryJournal
from .port import (
    AT_ONCE,
    DELETED,
    LOST,
    PARTITIONS,
    Deleted,
    Entry,
    Journal,
    Query,
    View,
    partition_of,
    replay,
    short_hash,
)
from .record import BadRecord, Codec, NewerFormat
from .terms import indexed_words, wanted_words

__all__ = [
    "AT_ONCE",
    "DELETED",
    "LOST",
    "PARTITIONS",
    "BadRecord",
    "Codec",
    "Deleted",
    "Entry",
    "Journal",
    "JsonlJournal",
    "MemoryJournal",
    "NewerFormat",
    "Problem",
    "Query",
    "Repaired",
    "Report",
    "View",
    "check",
    "indexed_words",
    "partition_of",
    "repair",
    "replay",
    "short_hash",
    "wanted_words",
]
