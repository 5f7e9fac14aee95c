"""Contenders take turns at the same work, so that drift in the machine hits all alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from ringway.bench.errors import CannotRunError
from ringway.bench.results import Absence, Case, Chart, Point, Series
from ringway.bench.stats import Sample
from ringway.bench.work import Storage, Workload
from ringway.errors import RingwayError

Runner = Callable[[Workload], Sample]


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[], AbstractContextManager[Runner]]
    """Sets it up. It then takes no CPU but while its runner is called."""
    storage: Sequence[Storage] = ()


def note(case: Case, what: str, error: Exception) -> None:
    absences = case.not_run if isinstance(error, CannotRunError) else case.failed
    if (absence := Absence(what, str(error))) not in absences:
        absences.append(absence)


@dataclass
class Turns:
    """One comparison. A contender that cannot run, or fails, is noted, and the others go on."""

    case: Case
    chart: Chart
    contenders: list[Contender]
    count: int
    pairs: Sequence[tuple[str, str]]
    on_turn: Callable[[str, Point, int], None]
    on_point: Callable[[Point], None]

    def take(self, points: Sequence[Point]) -> None:
        real = [each for contender in self.contenders for each in contender.storage if each.real]
        if len(set(real)) < len(real):
            self._take_one_at_a_time(points)
        else:
            self._take_side_by_side(points)

    def _take_side_by_side(self, points: Sequence[Point]) -> None:
        with ExitStack() as stack:
            runners = {}
            for contender in list(self.contenders):
                with self._guard(contender):
                    runners[contender.name] = stack.enter_context(contender.open())
            for point in points:
                samples: dict[str, list[Sample]] = {}
                for turn in range(self.count):
                    for contender in list(self.contenders):
                        with self._guard(contender):
                            self._run(contender, runners[contender.name], point, turn, samples)
                self._finish(point, samples)

    def _take_one_at_a_time(self, points: Sequence[Point]) -> None:
        """They share a real drive, so each is set up anew for a turn at all the points."""
        samples: list[dict[str, list[Sample]]] = [{} for _ in points]
        for turn in range(self.count):
            for contender in list(self.contenders):
                with self._guard(contender), contender.open() as runner:
                    for point, taken in zip(points, samples, strict=True):
                        self._run(contender, runner, point, turn, taken)
        for point, taken in zip(points, samples, strict=True):
            self._finish(point, taken)

    @contextmanager
    def _guard(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except (RingwayError, OSError) as error:
            note(self.case, contender.name, error)
            self.contenders.remove(contender)

    def _run(
        self,
        contender: Contender,
        runner: Runner,
        point: Point,
        turn: int,
        samples: dict[str, list[Sample]],
    ) -> None:
        """Every timed load passes here, so this is what keeps writes from the user's drives."""
        for storage in contender.storage:
            if point.workload.writes and not storage.writable:
                note(self.case, "writes", needs_destroy(storage))
                return
        self.on_turn(contender.name, point, turn)
        try:
            sample = runner(point.workload)
        except CannotRunError as error:
            note(self.case, contender.name, error)
        else:
            samples.setdefault(contender.name, []).append(sample)

    def _finish(self, point: Point, samples: dict[str, list[Sample]]) -> None:
        for name, taken in samples.items():
            if len(taken) == self.count:
                point.series[name] = Series.of(taken, self.chart.histograms)
        for of, to in self.pairs:
            point.add_ratio(of, to)
        if point.series:
            self.chart.points.append(point)
            self.on_point(point)


def needs_destroy(storage: Storage) -> CannotRunError:
    return CannotRunError(f"writing destroys its data, and so needs --destroy {storage.name}")
