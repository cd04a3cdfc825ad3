"""Follows containers' logs across reconnects and restarts, at a pace that the triggerer can bear."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Protocol

from airflow_trainer_provider._cluster.api import (
    Api,
    ApiError,
    ForbiddenError,
    NotFoundError,
    RejectedError,
    UnauthorizedError,
    UnavailableError,
)
from airflow_trainer_provider._cluster.jobs import JobRef, read_snapshot
from airflow_trainer_provider._cluster.loglines import Drawing, LineReader, text_of
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.retries import DENIED_PAUSE, pauses, retrying
from airflow_trainer_provider._lifecycle.pods import LogSource, log_sources

_LINES_PER_SECOND = 200
_HEARD_PER_SECOND = 2_000  # To read a line for progress costs far less than to relay it.
_BYTES_PER_SECOND = 8 * 1024 * 1024
_SLICE_BYTES = 8192  # The event loop gets a turn after each.
_SMALL_BYTES = 1024  # After so little, nothing more is waiting, and the next read gives it that turn.
_SECOND_BYTES = len("2000-01-01T00:00:00")
_DRAIN_SECONDS = 60.0
_CHECK_SECONDS = 20.0
_LATE_LINES = 30
_REMOVED = "unable to retrieve container logs"


class Listener(Protocol):
    """Hears every source, also one whose lines are not shown."""

    def shows(self, source: LogSource) -> bool: ...

    def hear(self, source: LogSource, line: bytes, text: str) -> None:
        """`line` has its timestamp, unless it is a `Drawing`."""

    def miss(self, source: LogSource) -> None:
        """Some of its lines will never be heard."""


class _Budget:
    """So many lines a second, after a burst of a hundred seconds' worth."""

    def __init__(self, per_second: int) -> None:
        self._per_second, self._burst = per_second, 100 * per_second
        self._left, self._counted_at = float(self._burst), time.monotonic()
        self._flooded = False

    def take(self, wanted: int) -> int:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        # In a flood, let a second's worth build up, so that what is taken comes in readable runs.
        taken = 0 if self._flooded and self._left < self._per_second else min(wanted, int(self._left))
        self._left -= taken
        self._flooded = taken < wanted
        return taken


class LogRelay:
    """Passes each line of each source to `write` once, starting after `cursors`."""

    def __init__(
        self,
        api: Api,
        namespace: str,
        cursors: Mapping[str, str],
        write: Callable[[str], None],
        listener: Listener | None = None,
    ) -> None:
        self._api, self._namespace, self._write, self._listener = api, namespace, write, listener
        self._cursors = dict(cursors)
        self._sources: dict[str, LogSource] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._read_whole: dict[str, LogSource] = {}
        self._shown, self._heard = _Budget(_LINES_PER_SECOND), _Budget(_HEARD_PER_SECOND)
        self._late: set[str] = set()
        self._lost_after: dict[str, str] = {}
        self._unreadable: set[str] = set()
        self._ended: set[str] = (
            set()
        )  # Followed to their end, so nothing is lost when the container is removed.
        self._cut_short: set[str] = set()
        self._skipped = 0
        self.forbidden = False

    @property
    def cursors(self) -> dict[str, str]:
        if not self._sources:
            return dict(self._cursors)
        return {key: cursor for key, cursor in self._cursors.items() if key in self._sources}

    def follow(self, sources: Iterable[LogSource], late: Collection[LogSource] = ()) -> None:
        """Follow these containers, the `late` ones from their last few lines.

        One that is no longer listed is still read to its end.
        """
        self._sources = {_key(source): source for source in (*sources, *late)}
        self._late = set(map(_key, late))
        self._resume()

    def is_cut_short(self, source: LogSource) -> bool:
        """Whether the last attempt to read to its end has failed."""
        return self.forbidden or _key(source) in self._cut_short

    def leave(self, source: LogSource) -> None:
        """Stop reading it, short of its end."""
        self._sources.pop(_key(source), None)
        if follower := self._followers.get(_key(source)):
            follower.cancel()

    async def check(self, sources: Iterable[LogSource]) -> bool:
        """Read these afresh up to now, as a connection can die in silence. Says whether all could be read."""
        await self.close()
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                reads = (self._read(_key(source), source, follow=False) for source in sources)
                return all(read is True for read in await asyncio.gather(*reads, return_exceptions=True))
        except TimeoutError:
            return False
        finally:
            self._resume()

    async def drain(self) -> None:
        """Read what has been written so far, without waiting for containers that still run."""
        await self.close()
        reads = [
            self._catch_up(key, source) for key, source in self._sources.items() if not self._is_read(key)
        ]
        try:
            await asyncio.wait_for(asyncio.gather(*reads), _DRAIN_SECONDS)
        except TimeoutError:
            self._write(f"The rest of the log could not be read within {_DRAIN_SECONDS:.0f} s.")
        self._report_skipped()

    async def close(self) -> None:
        for task in self._followers.values():
            task.cancel()
        await asyncio.gather(*self._followers.values(), return_exceptions=True)

    def _resume(self) -> None:
        self._followers = {key: task for key, task in self._followers.items() if not task.done()}
        for key, source in self._sources.items():
            if key not in self._followers and not self._is_read(key):
                self._followers[key] = asyncio.create_task(self._follow(key, source))

    def _is_read(self, key: str) -> bool:
        return self.forbidden or self._read_whole.get(key) == self._sources[key]

    async def _follow(self, key: str, source: LogSource) -> None:
        backoff, complained = pauses(), False
        while True:
            began, cursor = time.monotonic(), self._cursors.get(key)
            try:
                await self._read(key, source, follow=True)
                if key not in self._sources or self._is_read(key):
                    return None
            except NotFoundError:
                self._read_whole[key] = source  # The pod is gone, and its log with it.
                self._note_end(key, is_read=key in self._ended)
                return None
            except ForbiddenError as error:
                return self._give_up(error)
            except UnauthorizedError:
                await asyncio.sleep(DENIED_PAUSE)  # The waiter meets the same, and says so.
            except (ApiError, UnavailableError) as error:
                if key not in self._sources and isinstance(error, ApiError):
                    return None
                # A quiet container's connection times out now and then, which is not worth a word.
                if time.monotonic() - began < 10 and not complained:
                    self._write(f"[{source.label}] The log is interrupted and will resume: {error}")
                    complained = True
            if self._cursors.get(key) != cursor:
                backoff, complained = pauses(), False
            await asyncio.sleep(next(backoff))
            source = self._sources.get(key, source)

    async def _catch_up(self, key: str, source: LogSource) -> None:
        self._note_end(key, is_read=False)
        try:
            await retrying(lambda: self._read(key, source, follow=False), _DRAIN_SECONDS / 2)
        except NotFoundError:
            # Controllers delete the other ranks' pods when one fails.
            self._note_end(key, is_read=key in self._ended)
        except ForbiddenError as error:
            self._give_up(error)
        except (ApiError, UnavailableError) as error:
            self._write(f"[{source.label}] The end of the log could not be read: {error}")

    async def _read(self, key: str, source: LogSource, *, follow: bool) -> bool:
        """Says whether the node could serve the log."""
        reader = LineReader(self._cursors.get(key, ""), drawings=bool(self._listener))
        since = reader.since
        tail = _LATE_LINES if key in self._late and not since else None
        chunks = self._api.log(
            self._namespace, source.pod, source.container, follow=follow, since=since, tail=tail
        )
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    if since:
                        self._note_rotation(key, source, since, chunk)
                        since = None
                    # Lines and cursor move together, with no await between, so a cancellation splits nothing.
                    for start in range(0, len(chunk), _SLICE_BYTES):
                        self._relay(key, source, reader, reader.feed(chunk[start : start + _SLICE_BYTES]))
                        if len(chunk) > _SMALL_BYTES:
                            await asyncio.sleep(_SLICE_BYTES / _BYTES_PER_SECOND)
            error = reader.node_error()
        except RejectedError as refusal:
            if not (error := str(refusal)).endswith("is terminated"):  # As after an eviction.
                raise
        if since:
            self._note_rotation(key, source, since, b"")
        if follow and not error and key in self._cursors:
            self._ended.add(key)
        removed = key in self._ended and (error or "").startswith(_REMOVED)
        self._note_end(key, is_read=removed or not error)
        if error and not removed and key not in self._unreadable:
            self._unreadable.add(key)
            self._write(f"The node of {source.label} cannot serve its log: {error}")
        if not source.running:
            self._relay(key, source, reader, reader.finish())
            self._read_whole[key] = source
        return not error

    def _note_end(self, key: str, *, is_read: bool) -> None:
        if is_read:
            self._cut_short.discard(key)
        else:
            self._cut_short.add(key)

    def _note_rotation(self, key: str, source: LogSource, since: str, beginning: bytes) -> None:
        """A resumed log repeats the second that we stopped in, unless that has been rotated away with what followed."""
        repeats = beginning[:_SECOND_BYTES] == since[:_SECOND_BYTES].encode()
        if self._listener and not repeats and self._lost_after.get(key) != since:
            self._lost_after[key] = since
            self._listener.miss(source)

    def _relay(self, key: str, source: LogSource, reader: LineReader, lines: list[bytes]) -> None:
        if cursor := reader.cursor:
            self._cursors[key] = cursor
        if not lines:
            return
        listener = self._listener
        heard = self._heard.take(len(lines)) if listener else 0
        whole = (
            sum(type(line) is not Drawing for line in lines) if not listener or listener.shows(source) else 0
        )
        if shown := whole and self._shown.take(whole):
            self._report_skipped()
        self._skipped += whole - shown
        for number, line in enumerate(lines):
            if number >= heard and not shown:
                break
            text = text_of(line)
            if shown and type(line) is not Drawing:
                self._write(f"[{source.label}] {text}")
                shown -= 1
            if listener and number < heard:
                listener.hear(source, line, text)
        if listener and heard < len(lines):
            listener.miss(source)
            # Even a flood must not hide that the loss is NaN.
            if last := next((line for line in reversed(lines[heard:]) if b"oss" in line), None):
                listener.hear(source, last, text_of(last))

    def _report_skipped(self) -> None:
        if self._skipped:
            self._write(
                f"Skipped {self._skipped} lines: the job writes more than {_LINES_PER_SECOND} a second."
            )
            self._skipped = 0

    def _give_up(self, error: ForbiddenError) -> None:
        if not self.forbidden:
            self._write(f"Carrying on without the job's log: {error}")
        self.forbidden = True


def _key(source: LogSource) -> str:
    return f"{source.uid[:8]}/{source.container}"


async def replay(api: Api, ref: JobRef, ranks: Collection[int] | None, write: Callable[[str], None]) -> None:
    """What its node still has of a finished job's log, without its secrets."""
    if snapshot := await read_snapshot(api, ref):
        await (mask := Mask()).learn(api, snapshot.job)
        relay = LogRelay(api, ref.namespace, {}, lambda line: write(mask.text(line)))
        relay.follow(log_sources(snapshot, ranks))
        await relay.drain()


async def log_tail(api: Api, namespace: str, pod: str, container: str, lines: int) -> list[str]:
    """A container's last lines, or none if they cannot be had."""

    async def read() -> list[str]:
        reader = LineReader()
        tail = [
            line
            async for chunk in api.log(namespace, pod, container, tail=lines)
            for line in reader.feed(chunk)
        ]
        return [text_of(line) for line in tail + ([] if reader.node_error() else reader.finish())]

    with suppress(ApiError, UnavailableError, TimeoutError):
        return await asyncio.wait_for(retrying(read, 10), _DRAIN_SECONDS)
    return []
