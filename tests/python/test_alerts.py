"""The manual's alert rules, run by promtool on what the exporter says of a real daemon."""

import json
import re
from contextlib import closing

from python.metrics import Metrics, promtool
from support.blk import IOERR, Op
from support.daemon import ROOT
from support.peer import Peer
from support.waiting import wait_until

MANUAL = (ROOT / "docs/monitoring.md").read_text()
RULES = re.search(r"```yaml\n(groups:.*?)```", MANUAL, re.DOTALL)[1]
MINUTES = 60


def scrape(op):
    """Each series, in PromQL's spelling, with its value."""
    series = {}
    for sample in Metrics(op.ok("exporter --once")).samples:
        labels = ",".join(f"{key}={json.dumps(value)}" for key, value in sample.labels.items())
        series[f"{sample.name}{{{labels}}}"] = sample.value
    return series


def steady(series):
    return {name: f"{value}+0x{MINUTES}" for name, value in series.items()}


def moving(series, metric, values):
    return steady(series) | {name: values for name in series if name.startswith(metric)}


def case(series, *alerts):
    """After an hour of these series, exactly these alerts fire."""
    names = [f"Ringway{alert}" for alert in alerts]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{MINUTES}m",
                "exp_samples": [
                    {"labels": f'{{alertname="{name}"}}', "value": 1} for name in names
                ],
            }
        ],
    }


def test_each_rule_fires_for_its_trouble_and_for_no_other(pool):
    pool.ok("volume create pool/a 8M --disk vm0")
    pool.rig.serve("file", "uring")
    pool.ok(f"bdev create aio image --readonly --path {pool.rig.file('image', 1 << 20)}")
    pool.ok("volume create pool/lazy --from-bdev image")
    fault = pool.rig.serve_faulty("faulty")
    well = scrape(pool)
    cases = [
        case(steady(well)),
        case(moving(well, "ringway_state_writable", f"0+0x{MINUTES}"), "StateUnwritable"),
        case(moving(well, "ringway_bdev_errors_total", f"0+1x{MINUTES}"), "Errors"),
        case(moving(well, "ringway_reactor_busy", f"0+59x{MINUTES}"), "ReactorSaturated"),
        case(moving(well, "ringway_bdev_oldest", f"2+0x{MINUTES}"), "StorageSlow"),
        case(moving(well, "ringway_store_free", f"1000+0x{MINUTES}"), "StoreNearlyFull"),
        case(moving(well, "ringway_store_free", f"6e7-1e5x{MINUTES}"), "StoreFullInADay"),
        case(moving(well, "ringway_store_held", f"1+0x{MINUTES}"), "WritesHeld"),
        case(moving(well, "ringway_store_damaged", f"1+0x{MINUTES}"), "VolumesDamaged"),
        case(moving(well, "ringway_store_leaked", f"1e6+0x{MINUTES}"), "SpaceLeaked"),
        case(
            steady({k.replace('state="ok"', 'state="changed"'): v for k, v in well.items()}),
            "SourceChanged",
        ),
        case(
            steady(well | {'ringway_volume_in_transit{bdev="a",state="leaving"}': 0}),
            "MoveUnresolved",
        ),
        case(steady(well | {'ringway_job_idle_seconds{kind="rebuild"}': 700}), "JobStalled"),
    ]
    fault.set(fail=["write"])
    assert pool.rig.connect("faulty").run(Op.WRITE, 0, bytes(512)).status == IOERR
    pool.rig.file("file-disk").unlink()
    wait_until(lambda: pool.rpc("bdev_get_health", name="file-disk")[0]["reason"], "it to be seen")
    cases.append(case(steady(scrape(pool)), "StorageSick"))

    pool.rig.disconnect()
    with closing(Peer(pool.daemon.socket("vm0"))) as vm:
        assert vm.connect() == "served"
        pool.daemon.stop()
        cases.append(case(steady(scrape(pool)), "Down"))
        pool.daemon.start()
        after = ["StorageSick", "DeviceMissing", "DiskDown", "VmWithoutDisk"]
        cases.append(case(steady(scrape(pool)), *after))

    assert all(name in json.dumps(cases) for name in re.findall(r"alert: (\w+)", RULES))
    (pool.folder / "rules.yaml").write_text(RULES)
    (pool.folder / "cases.yaml").write_text(
        json.dumps({"rule_files": ["rules.yaml"], "tests": cases})
    )
    promtool("check", "rules", pool.folder / "rules.yaml")
    promtool("test", "rules", pool.folder / "cases.yaml")
