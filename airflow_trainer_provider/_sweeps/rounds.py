"""Which trials a round runs, given how the rounds before it went."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.space import Values, identity
from airflow_trainer_provider._sweeps.trials import Result, Trial
from airflow_trainer_provider.exceptions import InvalidInputError

Rounds = Sequence[Sequence[Result]]

_MOST_DRAWS = 200_000


def plan_round(search: Search, sweep: str, past: Rounds, begun: Iterable[Trial] = ()) -> list[Trial]:
    """Empty if the round is not needed. `begun` is what it ran before it was cleared, if it was."""
    if past and search.rungs:
        return survivors(search, past) if len(past) <= len(search.rungs) else []
    if not (count := search.new_trials(len(past))):
        return []
    results = [result for each in past for result in each]
    numbers = range(len(results), len(results) + count)
    # TPE would propose others once an earlier score has changed, but these have been paid for.
    kept = {trial.number: trial.values for trial in begun if trial.sweep == sweep}
    tried = [*(result.trial.values for result in results), *kept.values()]
    fresh = _unseen(_candidates(search, results, count), tried)
    stop = search.stop_at_step(len(past))
    return [Trial(sweep, number, kept.get(number) or next(fresh), stop) for number in numbers]


def _candidates(search: Search, results: Sequence[Result], count: int) -> Iterator[Values]:
    if search.search == "grid":
        yield from search.domain.grid()
    seed = f"{search.seed}/{len(results)}"
    if results:
        from airflow_trainer_provider._sweeps.tpe import proposals

        # In a small space TPE keeps returning to the best point, and chance has to find the rest.
        yield from itertools.islice(proposals(search, results, seed), 3 * count)
    yield from itertools.islice(search.domain.draws(seed), _MOST_DRAWS)


def _unseen(candidates: Iterable[Values], tried: Iterable[Values]) -> Iterator[Values]:
    seen = set(map(identity, tried))
    for values in candidates:
        if identity(values) not in seen:
            seen.add(identity(values))
            yield values
    raise InvalidInputError("The space has too few different values for so many trials. Widen its ranges.")


def survivors(search: Search, past: Rounds) -> list[Trial]:
    scored = [result for result in past[-1] if result.score is not None]
    scored.sort(key=lambda result: (search.cost(result.score), result.trial.number))
    best = scored[: max(1, len(past[-1]) // search.keep_one_in)]
    stop = search.stop_at_step(len(past))
    return [
        replace(result.trial, stop_at_step=stop, from_step=result.step or 0, continues=result.attempt)
        for result in sorted(best, key=lambda result: result.trial.number)
    ]
