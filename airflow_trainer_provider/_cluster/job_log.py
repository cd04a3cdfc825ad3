"""A job's log as its waiter needs it: relayed to the task's log, and read for progress."""

import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._cluster.loglines import Drawing
from airflow_trainer_provider._cluster.logs import LogRelay
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.status_log import Spectator, StatusLog
from airflow_trainer_provider._lifecycle.fields import moment
from airflow_trainer_provider._lifecycle.pace import OUR_LINE, Pace, Pulse, Stage
from airflow_trainer_provider._lifecycle.pods import LogSource, log_sources, ranked
from airflow_trainer_provider._lifecycle.progress_parsing import Reader, Reading
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import JobState, Phase
from airflow_trainer_provider._objects import Object

_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d(?:[.,]\d+)?")


@dataclass
class _Speaker:
    """One container."""

    reader: Reader
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=16))
    drawing: bool = False  # Its line is a bar's, whose timestamp says only when the bar began.

    def is_new(self, text: str) -> bool:
        """Whether it has not just said the same, but for the time of day."""
        if is_new := (said := _TIME_OF_DAY.sub("", text)) not in self.recent:
            self.recent.append(said)
        return is_new


@dataclass(frozen=True)
class _Move:
    """The last progress."""

    uid: str
    heard: float  # By the cluster's clock.
    written: float | None  # By its node's, which is compared with no other.


class JobLog:
    """Relays `ranks`. Whatever those are, it listens to rank 0, and to the last rank until rank 0 gives a loss.

    `wake` is called when the waiter may have to decide otherwise than after its last `pulse`.
    """

    def __init__(
        self,
        api: Api,
        namespace: str,
        ranks: Collection[int] | Literal["all"],
        cursors: Mapping[str, str],
        pace: Object,
        mask: Mask,
        status_log: StatusLog,
        spectator: Spectator | None,
        wake: Callable[[], None],
    ) -> None:
        self._api, self._mask, self._status_log = api, mask, status_log
        self._spectator, self._wake = spectator, wake
        self._ranks = None if isinstance(ranks, str) else frozenset(ranks)
        self._relay = LogRelay(api, namespace, cursors, self._write, self)
        self._pace = Pace.from_dict(pace)
        self._sources: list[LogSource] = []
        self._newest: dict[
            int | None, str
        ] = {}  # Each rank's pod. The ones before it say nothing of the pace.
        self._last_rank = 0
        self._dying: set[str] = set()  # The pods whose last words are relayed, whatever their ranks.
        self._speakers: dict[tuple[str, str], _Speaker] = {}
        self._move: _Move | None = None
        self._running = self._interrupted = self._suspected = False
        self._told = self._pace.pulse(watched=False)

    @property
    def cursors(self) -> dict[str, str]:
        return self._relay.cursors

    @property
    def pace(self) -> Object:
        """Store it with the cursors, as the lines after them take it on from there."""
        return self._pace.to_dict()

    @property
    def cut_short(self) -> set[str]:
        """The labels of the ranks whose logs could not be read to their ends."""
        present = (s for s in self._sources if s.rank is not None and self._newest[s.rank] == s.uid)
        return {source.label for source in present if self._relay.is_cut_short(source)}

    def follow(self, snapshot: Snapshot, state: JobState) -> None:
        running = state.phase is Phase.RUNNING
        if (running or state.terminal) and not self._pace.first_rank_tells and len(snapshot.pods) > 1:
            self._last_rank = ranked(snapshot)[-1].rank or 0
        self._list(snapshot)
        self._interrupted |= self._running and not running
        self._running = running
        first = next((s for s in reversed(self._sources) if s.rank == 0), None)
        restarts = sum(s.restart_count for s in self._sources if first and s.uid == first.uid)
        generation = f"{first.uid[:8]}/{restarts}" if first else self._pace.generation or "unseen"
        if generation != self._pace.generation or (running and self._interrupted):
            self._pace.begin(generation, self._api.now())
            self._speakers = {key: s for key, s in self._speakers.items() if key[0] in self._newest.values()}
            self._move, self._interrupted = None, False
        if running and state.started_at:
            self._pace.excuse(state.started_at)

    def hear_all(self, snapshot: Snapshot) -> None:
        """Relay every rank of the present pods from now on, for the stacks that they print as they are stopped."""
        if self._ranks:
            self._dying = {source.uid for source in log_sources(snapshot, None) if source.running}
            self._list(snapshot)

    def pulse(self, now: float) -> Pulse:
        watched = self._running and not self._relay.forbidden and bool(self._listened())
        self._told = self._pace.pulse(watched=watched)
        return self._told

    async def confirm(self) -> None:
        """Read the log directly. Only a stall that the next `pulse` still shows is one."""
        if not await self._relay.check(self._listened()):
            self._pace.excuse(self._api.now())
        self._suspected = True

    async def drain(self) -> None:
        await self._relay.drain()

    async def close(self) -> None:
        await self._relay.close()

    # What the relay calls.

    def shows(self, source: LogSource) -> bool:
        return self._is_asked_for(source) or source.uid in self._dying

    def hear(self, source: LogSource, line: bytes, text: str) -> None:
        if source.rank is None:
            return
        if not (speaker := self._speakers.get(key := (source.uid, source.container))):
            speaker = self._speakers[key] = _Speaker(Reader(midway=self._pace.moves > 0))
        was_drawing, speaker.drawing = speaker.drawing, type(line) is Drawing
        if not (reading := speaker.reader.read(self._mask.text(text))):
            if not self._pace.readable and speaker.is_new(text):
                self._pace.excuse(self._api.now())
            return
        if self._spectator:
            self._spectator.heard(reading, source.label)
        if reading.advanced:
            speaker.recent.clear()
        elif reading.activity and reading.source != OUR_LINE and not speaker.is_new(text):
            return  # Our own line is repeated only as the work goes on. Any other has to show that it does.
        if self._newest.get(source.rank) == source.uid:
            self._take(reading, source, None if was_drawing or speaker.drawing else line)

    def miss(self, source: LogSource) -> None:
        self._pace.excuse(self._api.now())
        self._move = None

    def _write(self, line: str) -> None:
        self._status_log.job_output(self._mask.text(line))

    def _take(self, reading: Reading, source: LogSource, stamped: bytes | None) -> None:
        now = self._api.now()
        self._pace.hear(reading, now, self._gap(source, stamped, now) if reading.advanced else 0.0)
        if source.rank == 0 and not self._pace.first_rank_tells and "loss" in reading.metrics:
            self._pace.first_rank_tells, self._last_rank = True, 0
            for other in self._sources:
                if other.rank and not self.shows(other):
                    self._relay.leave(other)
            self._sources = [each for each in self._sources if not each.rank or self.shows(each)]
        if self._has_news() or (self._suspected and reading.advanced):
            self._told, self._suspected = self._pace.pulse(watched=False), False
            self._wake()

    def _gap(self, source: LogSource, stamped: bytes | None, now: float) -> float:
        """The time since the last progress. Lines that are read late come all at once, so their timestamps count."""
        written = moment(stamped.partition(b" ")[0].decode("ascii", "replace")) if stamped else None
        before, self._move = self._move, _Move(source.uid, now, written)
        if not before:
            return 0.0
        if written and before.written and before.uid == source.uid:
            return max(written - before.written, 0.0)
        return max(now - before.heard, 0.0)

    def _has_news(self) -> bool:
        """Progress only puts a stall off, unless it leads to a stage that allows less."""
        pace, told = self._pace, self._told
        if (pace.readable, pace.is_known, pace.diverged) != (told.readable, told.is_known, told.diverged):
            return True
        return told.stage is not Stage.TRAINING and pace.stage is not told.stage

    def _list(self, snapshot: Snapshot) -> None:
        heard = None if self._ranks is None else self._ranks | {0, self._last_rank}
        self._sources = [s for s in log_sources(snapshot, heard) if s.rank is not None or self.shows(s)]
        self._newest |= {source.rank: source.uid for source in self._sources}
        late = [s for s in log_sources(snapshot, None) if s.uid in self._dying] if self._dying else []
        if not late:
            self._dying = set()
        self._relay.follow(self._sources, [source for source in late if source not in self._sources])

    def _is_asked_for(self, source: LogSource) -> bool:
        if self._ranks is None or source.rank in self._ranks:
            return True
        return source.rank is None and bool(self._ranks)

    def _listened(self) -> list[LogSource]:
        """The logs that have to be read to tell a stall. The node that hangs may well be unable to serve its own."""
        ranked_ones = (s for s in self._sources if s.rank is not None and self._newest[s.rank] == s.uid)
        return [s for s in ranked_ones if s.running and not (s.rank and self._pace.first_rank_tells)]
