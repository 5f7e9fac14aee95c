"""Ratios, spreads, searches and the order of turns, on made-up figures."""

import json
from contextlib import contextmanager

import pytest

from ringway.bench import fio, stats
from ringway.bench.cases.scaling import core_counts
from ringway.bench.cases.targets import Bound
from ringway.bench.errors import BenchmarkError, CannotRunError
from ringway.bench.progress import number
from ringway.bench.results import Absence, Case, Chart, Point
from ringway.bench.stats import Sample, Spread
from ringway.bench.turns import Contender, Turns
from ringway.bench.work import MIB, Layout, Storage, Workload


def test_each_turn_is_set_against_its_neighbours():
    assert sorted(stats.neighbour_ratios([10, 40, 90], [5, 10, 30])) == [2, 3, 4, 8, 9]
    later = stats.neighbour_ratios([10, 40, 90], [5, 10, 20], ours_first=False)
    assert sorted(later) == [1, 2, 2, 4, 4.5]


def test_loads_side_by_side_are_summed():
    def part(ios, latency):
        figures = {"ios": ios, "iops": ios, "mib_per_second": 1, "least_vm_iops": ios / 2}
        return Sample(figures | {"mean_us": latency}, {latency: ios})

    both = stats.combine([part(9500, 2), part(500, 22)]).figures
    assert (both["iops"], both["least_vm_iops"], both["mean_us"]) == (10_000, 250, 3)
    assert (both["p50_us"], both["p90_us"], both["p99_us"]) == (2, 2, 22)


@pytest.mark.parametrize("most", [0, 1, 23, 24, 107, 333, 500])
def test_search(most):
    good, bad = (106, 501) if most > 106 else (0, 501)
    assert stats.search_most(lambda count: count <= most, good, bad, 0) == most
    assert most / 1.25 <= stats.search_most(lambda count: count <= most, good, bad, 0.25) <= most


def test_bounds():
    assert [Bound("iops", 3.5).holds(ratio) for ratio in (3.49, 3.5)] == [False, True]
    assert [Bound("p50_us", at_most=1.1).holds(ratio) for ratio in (1.1, 1.11)] == [True, False]
    assert Bound("cpu_us").holds(9) is None


def test_vms_get_parts_that_do_not_overlap():
    drives = [Storage("file", name, size_bytes=mib * MIB) for name, mib in (("a", 91), ("b", 50))]
    extents = [Layout(tuple(drives), vms=5).extent(vm) for vm in range(5)]
    in_mib = [(offset // MIB, size // MIB) for offset, size in extents]
    assert in_mib == [(0, 30), (0, 25), (30, 30), (25, 25), (60, 30)]
    assert (core_counts(6, full=True), core_counts(6, full=False)) == ([1, 2, 4, 6], [1, 4])


def test_numbers():
    shown = [number(value) for value in (0, 0.1234, 99.96, 1234, 12_345, 999_999, 12_345_678)]
    assert shown == ["0", "0.123", "100", "1,230", "12.3k", "1M", "12.3M"]


def test_fio_report():
    def side(ios, ns):
        latency = {"mean": ns, "bins": {str(ns): ios}}
        return {"total_ios": ios, "iops": ios / 2, "bw_bytes": MIB, "lat_ns": latency}

    job = {"jobname": "vm0", "error": 0, "read": side(70, 1000), "write": side(30, 11_000)}
    text = "<a> note: {x}\n" + json.dumps({"client_stats": [job, job | {"jobname": "All clients"}]})
    figures = fio.samples(text, 1)[0].figures
    assert (figures["iops"], figures["mib_per_second"], figures["mean_us"]) == (50, 2, 4)
    assert (figures["p50_us"], figures["p90_us"]) == (1, 11)
    with pytest.raises(BenchmarkError, match="on 1 jobs, not on 2"):
        fio.samples(text, 2)
    with pytest.raises(BenchmarkError, match="error 5"):
        fio.samples(json.dumps({"jobs": [job | {"error": 5}]}), 1)
    with pytest.raises(BenchmarkError, match="no report: refused"):
        fio.samples("refused", 1)


def take_turns(rates, storage=(), workload=None):
    """Each contender gives its rates in order, or raises them."""
    events = []

    def contender(name):
        def run(_workload):
            events.append(name)
            if isinstance(rate := rates[name].pop(0), Exception):
                raise rate
            return Sample({"iops": rate})

        @contextmanager
        def start():
            events.append(f"+{name}")
            yield run
            events.append(f"-{name}")

        return Contender(name, start, storage)

    case, point = Case("", "", ""), Point(workload or Workload())
    field, pairs = [contender(name) for name in rates], [("a", "b"), ("b", "a")]
    turns = Turns(case, Chart("", ["iops"]), field, 2, pairs, lambda *_: None, lambda _: None)
    turns.take([point])
    return " ".join(events), point, case


def test_contenders_alternate():
    events, point, _ = take_turns({"a": [10, 40], "b": [5, 10]})
    assert events == "+a +b a b a b -b -a"
    assert point.series["a"].spread["iops"] == Spread(25, 10, 40)
    ratios = [ratio.spread["iops"] for ratio in point.ratios]
    assert ratios == [Spread(4, 2, 8), Spread(1 / 4, 1 / 8, 1 / 2)]


def test_a_real_drive_has_one_user_at_a_time():
    events, point, _ = take_turns({"a": [1, 1], "b": [1, 1]}, [Storage("file", "d", real=True)])
    assert events == "+a a -a +b b -b +a a -a +b b -b"
    assert list(point.series) == ["a", "b"]


def test_the_others_go_on_without_one_that_fails():
    rates = {"a": [1, 2], "b": [1, BenchmarkError("hung")], "c": [CannotRunError("no")] * 2}
    _, point, case = take_turns(rates)
    assert (list(point.series), point.ratios) == (["a"], [])
    assert (case.failed, case.not_run) == ([Absence("b", "hung")], [Absence("c", "no")])
