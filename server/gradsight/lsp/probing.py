"""Runs the probe and the trials of fixes for the editor, one run at a time, and only when asked."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.lsp import probe_messages, probe_plans, trying
from gradsight.lsp.connection import REFUSED
from gradsight.lsp.documents import Document, path_of
from gradsight.lsp.observed import Probed
from gradsight.lsp.probe_messages import Ending, of_verdict
from gradsight.lsp.probe_plans import Aim, CannotRun, Plan
from gradsight.lsp.script_choice import Candidates, ScriptChoices, candidates
from gradsight.lsp.session import Session
from gradsight.lsp.snapshot import WorkspaceSnapshot
from gradsight.lsp.worker import Urgency
from gradsight.probe.report import Report
from gradsight.probe.request import Request
from gradsight.probe.runner import Prober
from gradsight.probe.trial_runs import Run, run_trials
from gradsight.syntax.configs import is_config
from gradsight.syntax.faults import internal_error
from gradsight.syntax.printing import relative

_CHANGED = "The code has changed since, so nothing is marked in it."
_NO_FIX = "There was no fix to try."


class _Outcome(NamedTuple):
    verdict: str
    reason: str
    ending: Ending = Ending("")
    device: str | None = None
    script: Path | None = None
    backwards: list[dict[str, object]] = []  # noqa: RUF012
    fixes: list[dict[str, object]] = []  # noqa: RUF012

    def as_json(self) -> dict[str, object]:
        covered = {"script": self.script and str(self.script), "backwards": self.backwards}
        offer = {"suggestedBatch": self.ending.retry.batch} if self.ending.retry else {}
        return {"verdict": self.verdict, "reason": self.reason, "device": self.device, **covered, **offer}


_Attempt = Callable[[WorkspaceSnapshot, Document, threading.Event, "_Progress"], Awaitable[_Outcome]]


class _Cancelled(Exception):
    pass


class Probing:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._connection = session.connection
        self._prober = Prober(standby=True)
        self._cancel: threading.Event | None = None  # of the latest run, until that ends
        self._turn = asyncio.Lock()
        self._numbers = count(1)
        self._choices = ScriptChoices(self._connection)
        self._batches: dict[Path, str] = {}  # each script's latest stand-in batch, reused for its trials
        self.token = ""  # of the latest run's progress

    @property
    def is_running(self) -> bool:
        return self._cancel is not None

    def cancel(self) -> bool:
        if self._cancel is not None:
            self._cancel.set()
        return self.is_running

    def stop(self) -> None:
        self._prober.close()

    async def run(
        self, uri: str, call: str, position: types.Position | None, asks: bool, batch: str
    ) -> dict[str, object]:
        aim = Aim(uri, call, position, asks, batch)
        return (await self._start(uri, partial(self._probe, aim))).as_json()

    async def try_fixes(self, uri: str, position: types.Position | None, rule: str) -> dict[str, object]:
        outcome = await self._start(uri, partial(self._try_fixes, trying.Wish(uri, position, rule)))
        return {**outcome.as_json(), "fixes": outcome.fixes}

    async def _start(self, uri: str, attempt: _Attempt) -> _Outcome:
        await self._session.is_configured.wait()  # the settings say what to run, and with which Python
        documents = self._session.documents
        if uri:
            document = documents.holding(uri) or documents.by_path.get(path_of(uri) or Path())
        else:
            document = next(
                (each for each in reversed(documents.by_path.values()) if not is_config(each.path)), None
            )
        refusal = self._refusal(document)
        if document is None or refusal:
            self._connection.show(types.MessageType.Warning, f"gradsight: {refusal}")
            return _Outcome("refused", refusal)
        self.cancel()
        cancel = self._cancel = threading.Event()
        # A task of its own, which winds the run down in order even if the request is cancelled.
        task = asyncio.create_task(self._run(self._session.snapshot, document, attempt, cancel))
        self._session.keep_snapshot_for(task)
        try:
            return await asyncio.shield(task)
        finally:
            cancel.set()

    def _refusal(self, document: Document | None) -> str:
        if not self._session.configuration.is_trusted:
            return "The probe runs this workspace's code, so it is off until you trust the workspace."
        return "" if document and not is_config(document.path) else "Open a Python file to probe it."

    async def _run(
        self, snapshot: WorkspaceSnapshot, document: Document, attempt: _Attempt, cancel: threading.Event
    ) -> _Outcome:
        session = self._session
        async with self._turn:
            self.token = f"gradsight-probe-{next(self._numbers)}"
            progress = _Progress(session, self.token, snapshot.configuration.root(document), document.path)
            session.observe(None)
            session.tell_status("running", "starting", progress.script)
            session.refresh_decorations()
            try:
                outcome = await attempt(snapshot, document, cancel, progress)
            except _Cancelled:
                outcome = _Outcome("cancelled", "The probe was cancelled.")
            except CannotRun as error:
                outcome = _not_run(progress.script, str(error), error.setting)
            except Exception as error:
                outcome = _not_run(progress.script, internal_error(error))
            if self._cancel is cancel:
                self._cancel = None
            progress.end()
            session.refresh_decorations()
            if outcome.verdict == "cancelled":
                session.tell_status("idle")
            else:
                session.tell_status(outcome.verdict, outcome.reason, progress.script)
                self._connection.log(types.MessageType.Info, f"Probe {outcome.verdict}: {outcome.reason}")
                probe_messages.show(session, outcome.ending, self.run)
            return outcome

    async def _probe(
        self,
        aim: Aim,
        snapshot: WorkspaceSnapshot,
        document: Document,
        cancel: threading.Event,
        progress: _Progress,
    ) -> _Outcome:
        work, script = self._session.worker.run, document.path
        at, until = await work(partial(probe_plans.lines_at, snapshot, document, aim), Urgency.ACTIONS)
        if not aim.call:
            if aim.asks:
                self._choices.forget(document.path)
            script = await self._script(partial(candidates, snapshot, document, script, at, aim.asks), cancel)
        progress.runs(script, aim.call)
        plan = await work(
            partial(probe_plans.plan_for, snapshot, document, script, aim.call, until), Urgency.ACTIONS
        )
        self._batches[plan.script] = aim.batch
        outcome, probed, report = await self._observe(snapshot, document, plan, cancel, progress)
        if batch := probed.result.suggested_batch:
            retry = aim._replace(asks=False, batch=batch)
            return outcome._replace(ending=outcome.ending._replace(retry=retry))
        if until and report.is_complete and probed.result.coverage.status_at(until) == "not run":
            self._choices.forget(document.path)  # another script may get there
        return outcome

    async def _script(self, find: Callable[[], Candidates], cancel: threading.Event) -> Path:
        among = await self._session.worker.run(find, Urgency.ACTIONS)
        if not among.scripts:
            raise CannotRun(
                f"{among.path.name} trains nothing by itself, and no script here imports it. "
                "Name the script in the setting gradsight.probe.entry, or probe a call.",
                "probe.entry",
            )
        if (script := await self._choices.choose(among, cancel)) is None:
            raise _Cancelled
        return script

    async def _try_fixes(
        self,
        wish: trying.Wish,
        snapshot: WorkspaceSnapshot,
        document: Document,
        cancel: threading.Event,
        progress: _Progress,
    ) -> _Outcome:
        session = self._session
        work, sources = session.worker.run, session.publisher.sources_of(document.path)
        choice = await work(partial(trying.choice_of, snapshot, document, wish, sources), Urgency.ACTIONS)
        if choice is None:
            raise CannotRun("No finding with a fix is at that place.")
        script, until = choice.origin, choice.observed_by.until if choice.observed_by else None
        if choice.observed_by is None:
            script = await self._script(
                partial(candidates, snapshot, choice.document, script, choice.at), cancel
            )
        progress.runs(script, choice.call)
        plan = await work(
            partial(probe_plans.plan_for, snapshot, choice.document, script, choice.call, until),
            Urgency.ACTIONS,
        )
        outcome, probed, report = await self._observe(snapshot, choice.document, plan, cancel, progress)
        wanted = await work(
            partial(probe_plans.plan_trials_of, snapshot, choice, probed, report), Urgency.ACTIONS
        )
        runs = await asyncio.to_thread(run_trials, wanted, self._runner(plan.script, cancel, progress))
        tried = await work(partial(probe_plans.read_trials, snapshot, probed, wanted, runs), Urgency.ACTIONS)
        if not tried.trials:
            ending = outcome.ending._replace(text=f"{outcome.ending.text} {_NO_FIX}")
            return outcome._replace(reason=f"{outcome.reason} {_NO_FIX}", ending=ending)
        remarks = [
            trying.told(wanted, tried.trials),
            probed.result.coverage.summary if wanted.trials else outcome.reason,
        ]
        self._connection.log(types.MessageType.Info, remarks[0])
        if tried.is_outdated(tried.texts, session.documents.by_path):
            remarks.append(_CHANGED)
        else:
            session.add_trials(tried)
        text = "\n".join(["gradsight tried the fixes with PyTorch:", *remarks])
        ending = outcome.ending._replace(text=text, kind=types.MessageType.Info, marked=None)
        return outcome._replace(fixes=trying.as_json(wanted, tried.trials), ending=ending)

    async def _observe(
        self,
        snapshot: WorkspaceSnapshot,
        document: Document,
        plan: Plan,
        cancel: threading.Event,
        progress: _Progress,
    ) -> tuple[_Outcome, Probed, Report]:
        session, work = self._session, self._session.worker.run
        if batch := self._batches.get(plan.script):
            plan = plan._replace(request=replace(plan.request, batch=batch))
        report = await asyncio.to_thread(self._runner(plan.script, cancel, progress), plan.request, "")
        probed = await work(partial(probe_plans.read, snapshot, document, plan, report), Urgency.ACTIONS)
        result = probed.result
        calls = await work(partial(probe_plans.calls_as_json, snapshot, probed), Urgency.ACTIONS)
        marked = await work(partial(probe_plans.marked_by, snapshot, probed), Urgency.ACTIONS)
        remarks = [result.reason, result.coverage.summary, *result.notes]
        # The message of a fault is kept short. The status and the log have the rest.
        told = [result.reason] if result.verdict == "failed" else remarks
        if probed.is_outdated(probed.texts, session.documents.by_path):
            remarks, told, marked = [*remarks, _CHANGED], [*told, _CHANGED], None
        else:
            session.observe(probed)
        offered = result.suggested_batch
        ending = of_verdict(result.verdict, progress.script, " ".join(told))._replace(
            marked=marked,
            setting=result.setting,
            retry=Aim(document.uri, probed.call, None, False, offered) if offered else None,
        )
        outcome = _Outcome(
            result.verdict, " ".join(remarks), ending, result.device or None, plan.script, calls
        )
        return outcome, probed, report

    def _runner(self, script: Path, cancel: threading.Event, progress: _Progress) -> Run:
        """Make the function that runs one probe. It blocks, so call it on another thread."""
        on_loop = asyncio.get_running_loop().call_soon_threadsafe

        def run(request: Request, which: str) -> Report:
            stage = f", {which}" if which else ""
            if not cancel.is_set():
                report = self._prober.run(
                    request, cancel, lambda text: on_loop(progress.report, f"{script.name}{stage}, {text}")
                )
                log = f"Probe of {script} with {request.python}, in {request.folder}{stage}\n{report.output}"
                on_loop(self._connection.log, types.MessageType.Info, log.rstrip())
            if cancel.is_set() or report.ending == "cancelled":
                raise _Cancelled
            return report

        return run


def _not_run(script: str, reason: str, setting: str = "") -> _Outcome:
    ending = of_verdict("inconclusive", script, reason)._replace(setting=setting)
    return _Outcome("inconclusive", reason, ending)


class _Progress:
    """Reports progress without waiting for the editor to create its progress bar."""

    def __init__(self, session: Session, token: str, root: Path, file: Path) -> None:
        self._session, self._token, self._root = session, token, root
        self.script = relative(file, root)  # until it is known which script runs that file
        self._message = "starting"
        self._has_begun = self._has_ended = False
        if session.dialect.shows_progress:
            answer = session.connection.request(types.WINDOW_WORK_DONE_PROGRESS_CREATE, {"token": token})
            answer.add_done_callback(self._begin)

    def runs(self, script: Path, call: str) -> None:
        self.script = f"{'a call in ' * bool(call)}{relative(script, self._root)}"

    def report(self, message: str) -> None:
        self._message = message
        self._session.tell_status("running", message, self.script)
        self._send({"kind": "report", "message": message, "cancellable": True})

    def end(self) -> None:
        self._has_ended = True
        self._send({"kind": "end"})

    def _begin(self, answer: asyncio.Future[object]) -> None:
        self._has_begun = answer.result() is not REFUSED
        self._send({"kind": "begin", "title": "Probe", "message": self._message, "cancellable": True})
        if self._has_ended:
            self.end()

    def _send(self, value: dict[str, object]) -> None:
        if self._has_begun:
            self._session.connection.notify(types.PROGRESS, types.ProgressParams(self._token, value))
