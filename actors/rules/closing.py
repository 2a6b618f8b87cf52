"""The rules for closing and restoring a session, and the reports that they store."""

from datetime import datetime, timedelta
from typing import Any

from ..values.records import Closing, Git, MemoryEntry, Restoration, SavedState, Summary
from .decision import Command, Decision
from .state import SessionState

_STALE = timedelta(days=7)


class Close(Command, frozen=True):
    working_directory: str
    git: Git | None
    metrics: dict[str, Any]
    metadata: dict[str, Any]

    def decide(self, d: Decision) -> None:
        if not d.state.listing.closed:
            d.require_writable("close it")
            d.require_idle("close it")
            d.emit(closing(d.state, d.now, self))


class Restore(Command, frozen=True):
    report: Restoration

    def decide(self, d: Decision) -> None:
        d.require_writable("restore it")
        if d.state.listing.closed:
            d.emit(self.report)


def memory_entries(state: SessionState) -> list[MemoryEntry]:
    return [
        MemoryEntry(namespace, key, value)
        for namespace, entries in state.memory.items()
        for key, value in entries.items()
    ]


def summary(state: SessionState, now: datetime) -> Summary:
    statuses = [todo.status for todo in state.listing.todos]
    return Summary(
        tasks_run=len(statuses) - statuses.count("pending"),
        tasks_succeeded=statuses.count("completed"),
        tasks_failed=statuses.count("failed"),
        commands_run=state.commands_run,
        files_modified=len(state.files),
        agents_spawned=len(state.agents),
        duration=(now - state.listing.created_at).total_seconds(),
    )


def closing(state: SessionState, now: datetime, command: Close) -> Closing:
    saved = SavedState(
        started_at=state.listing.created_at,
        ended_at=now,
        working_directory=command.working_directory,
        tasks=state.listing.todos,
        agents=tuple(state.agents),
        memory=tuple(memory_entries(state)),
        git=command.git,
        metrics=command.metrics,
        metadata=state.listing.metadata | command.metadata,
    )
    return Closing(saved, summary(state, now))


def restoration(
    session_id: str, saved: SavedState, now: datetime, directory_exists: bool, git: Git | None
) -> Restoration:
    """Compare what was saved with how things stand now."""
    warnings = []
    if (age := now - saved.ended_at) > _STALE:
        warnings.append(f"the session is {age.days} days old")
    if incomplete := sum(task.incomplete for task in saved.tasks):
        warnings.append(f"{incomplete} of {len(saved.tasks)} tasks are incomplete")
    if not directory_exists:
        warnings.append(f"the working directory {saved.working_directory} is missing")
    elif saved.git and saved.git.branch != (branch := git.branch if git else None):
        warnings.append(f"the git branch has changed from {saved.git.branch} to {branch}")
    return Restoration(
        session_id=session_id,
        tasks=len(saved.tasks),
        agents=len(saved.agents),
        memory_entries=len(saved.memory),
        warnings=tuple(warnings),
    )
