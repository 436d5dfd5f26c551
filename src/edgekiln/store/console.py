"""Shortens Snakemake's output to one line for each of our jobs. What it says of the user's own rules stays."""

import logging
import sys
from collections.abc import Callable, Collection
from typing import Protocol

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

_ROUTINE_EVENTS = (
    LogEvent.RUN_INFO,
    LogEvent.PROGRESS,
    LogEvent.WORKFLOW_STARTED,
    LogEvent.RESOURCES_INFO,
    LogEvent.JOB_STARTED,
)
# These lines come without an event. Should one be reworded, it is merely shown.
_ROUTINE_LINES = (
    "Building DAG",
    "Using shell",
    "Provided cores",
    "Rules claiming",
    "Conda environments: ignored",
    "host:",
    "Assuming unrestricted",
    "Select jobs",
    "Execute ",
    "Shutting down",
    "Complete log",
    "Elapsed time",
    "Retrieving",
)
_INTERRUPTED = "Terminating processes on user request"
_RESTORED = ("Restored previous version of results/", "Restored previous version of .edgekiln/")


class Listener(Protocol):
    is_interrupted: bool

    @property
    def rule_names(self) -> Collection[str]: ...

    def on_finish(self, rule: str, output: str) -> None:
        """Is called for each of our jobs that ends well, with its first output, before the next one starts."""

    def failure_of(self, output: str) -> str | None: ...


class Console(LogHandlerBase):
    """A logger plugin, which hands all that it does not shorten on to Snakemake's own handler."""

    writes_to_stream = has_filter = has_formatter = True
    writes_to_file = needs_rulegraph = False

    def connect(self, listener: Listener, default: logging.Handler | None, is_brief: Callable[[], bool]) -> None:
        self._listener, self._default, self._is_brief = listener, default, is_brief
        self._ours: dict[int, tuple[str, str]] = {}  # The rule and the first output of each job, by its id.
        self._silent: set[int] = set()
        self._started, self._total = 0, 0

    def emit(self, record: logging.LogRecord) -> None:
        event, facts = getattr(record, "event", None), vars(record)
        self._follow(event, facts)
        self._listener.is_interrupted |= str(record.msg).startswith(_INTERRUPTED)
        if self._default is None or str(record.msg).startswith(_RESTORED):  # That output never left its place.
            return
        if self._listener.is_interrupted and self._is_brief():  # All that follows is about the jobs that it has ended.
            return
        if not self._is_brief():
            self._default.handle(record)
        elif line := self._own_line(event, facts):
            print(line, file=sys.stderr, flush=True)
        elif not self._is_routine(event, facts):
            self._default.handle(record)

    def _follow(self, event: LogEvent | None, facts: dict) -> None:
        if event == LogEvent.RUN_INFO:
            self._total = facts.get("stats", {}).get("total", 0)
        elif event == LogEvent.PROGRESS:  # A `checkpoint` rule adds jobs on the way.
            self._total = facts.get("total", self._total)
        elif event == LogEvent.JOB_INFO:
            self._started += 1
            if facts["rule_name"] in self._listener.rule_names:
                self._ours[facts["jobid"]] = facts["rule_name"], facts["output"][0].removesuffix(" (update)")
            elif not facts["output"] and not facts["shellcmd"]:  # It only collects targets.
                self._silent.add(facts["jobid"])
        elif event == LogEvent.JOB_FINISHED and facts.get("job_id") in self._ours:
            self._listener.on_finish(*self._ours[facts["job_id"]])

    def _own_line(self, event: LogEvent | None, facts: dict) -> str | None:
        if facts.get("jobid") not in self._ours:
            return None
        rule, output = self._ours[facts["jobid"]]
        if event == LogEvent.JOB_INFO:
            count = f"{self._started}/{self._total}" if self._total else self._started
            return f"[{count}] {facts['rule_msg'] or rule}"
        # A job that was killed, or never began, has left no message. Snakemake's own then stands.
        if event == LogEvent.JOB_ERROR and self._listener.failure_of(output):
            return f"A job of rule {rule} failed; the reason is at the end."
        return None

    def _is_routine(self, event: LogEvent | None, facts: dict) -> bool:
        if event in (LogEvent.JOB_INFO, LogEvent.JOB_FINISHED):
            return facts.get("jobid", facts.get("job_id")) in {*self._silent, *self._ours}
        if event == LogEvent.JOB_ERROR:
            return False
        text = str(facts["msg"])
        is_of_our_job = any(f"failed job {rule} " in text for rule in self._listener.rule_names)
        is_of_our_job |= "edgekiln.store.running.launch" in text
        is_chatter = text.startswith(_ROUTINE_LINES) or "missing provenance" in text
        return event in _ROUTINE_EVENTS or is_of_our_job or is_chatter
