"""Shortens Snakemake's output to one line for each of our jobs. What it says of the user's own rules stays."""

import logging
import sys
from collections.abc import Callable, Collection
from typing import Any

from snakemake.logging import logger

_CHATTER = (
    *("Building DAG", "Using shell", "Provided cores", "Rules claiming", "Conda environments: ignored", "host:"),
    *(
        "Assuming unrestricted",
        "Select jobs",
        "Execute ",
        "Shutting down",
        "Complete log",
        "Elapsed time",
        "Retrieving",
    ),
)
_RESTORED = ("Restored previous version of results/", "Restored previous version of .edgekiln/")


class Console(logging.Filter):
    def __init__(
        self,
        rules: Collection[str],
        on_finish: Callable[[str, str], None],
        failure_of: Callable[[str], str | None],
        settings: Any,
        executes: Callable[[], bool],
    ) -> None:
        """`on_finish` is given the rule and first output of each of our jobs that ends well, before the next starts."""
        super().__init__()
        self._rules, self._on_finish, self._failure_of, self._executes = rules, on_finish, failure_of, executes
        wishes = ("verbose", "printshellcmds", "quiet", "log_handler_settings")  # Each asks for Snakemake's own output.
        self._is_wanted = not any(getattr(settings, name, None) for name in wishes)
        self._ours: dict[int, tuple[str, str]] = {}
        self._silent: set[int] = set()
        self._started, self._total = 0, 0
        logger.filters[:] = [*(each for each in logger.filters if not isinstance(each, Console)), self]

    @property
    def _is_brief(self) -> bool:
        return self._is_wanted and self._executes()

    def filter(self, record: logging.LogRecord) -> bool:
        event, facts = str(getattr(record, "event", "")).rpartition(".")[2].lower(), vars(record)
        if event == "run_info":
            self._total = facts.get("stats", {}).get("total", 0)
        elif event == "progress":  # A `checkpoint` rule adds jobs on the way.
            self._total = facts.get("total", self._total)
        elif event == "job_info":
            self._started += 1
            if facts["rule_name"] in self._rules:
                self._ours[facts["jobid"]] = facts["rule_name"], facts["output"][0].removesuffix(" (update)")
                return self._as_one_line(record)
            if self._is_brief and not facts["output"] and not facts["shellcmd"]:  # It only collects targets.
                self._silent.add(facts["jobid"])
                return False
        elif event == "job_finished" and facts.get("job_id") in self._silent:
            return False
        elif event == "job_finished" and facts.get("job_id") in self._ours:
            self._on_finish(*self._ours[facts["job_id"]])
            return not self._is_brief
        elif str(record.msg).startswith(_RESTORED):  # It never left its place.
            return False
        return not (self._is_brief and self._is_noise(event, record))

    def _as_one_line(self, record: logging.LogRecord) -> bool:
        if self._is_brief:
            count = f"{self._started}/{self._total}" if self._total else self._started
            print(f"[{count}] {vars(record)['rule_msg'] or vars(record)['rule_name']}", file=sys.stderr, flush=True)
        return not self._is_brief

    def _is_noise(self, event: str, record: logging.LogRecord) -> bool:
        text = str(record.msg)
        if event in ("run_info", "progress", "workflow_started", "resources_info", "job_started"):
            return True
        if event == "job_error":  # A job that was killed, or never began, has said nothing itself.
            ours = self._ours.get(vars(record).get("jobid", -1))
            if not (ours and self._failure_of(ours[1])):
                return False
            print(f"A job of rule {ours[0]} failed; the reason is at the end.", file=sys.stderr)
            return True
        is_ours = "edgekiln.store.launch" in text or any(f"failed job {rule} " in text for rule in self._rules)
        return is_ours or text.startswith(_CHATTER) or "missing provenance" in text
