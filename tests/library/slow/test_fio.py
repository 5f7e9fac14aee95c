"""The distribution's fio with our engine, and the shared libraries."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from bench.command import contenders, grid, measure
from library.configs import blank_file, saved_store, write_config
from support.daemon import BUILD, ROOT
from support.memory import MIB
from support.waiting import DEADLINE, wait_until

ENGINE = BUILD / "ringway-fio.so"
RAM = ("bdev_malloc_create", {"name": "ram", "num_blocks": 2048, "block_size": 4096})
HALVES = "--numjobs=2 --size=50% --offset_increment=50%"


def run(command, folder, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, timeout=DEADLINE, check=False, **pipes, **options)


def command(words, common="--thread --ringway_conf=bdevs.json"):
    flags = ["--output-format=json", "--output=report", f"--ioengine={ENGINE}", *common.split()]
    return ["fio", *flags, *words.split()]


def report(folder):
    text = (folder / "report").read_text()
    return json.loads(text[f"\n{text}".index("\n{") :])["jobs"]


def fio(folder, words):
    done = run(command(words), folder)
    assert done.returncode == 0, done.stdout
    jobs = report(folder)
    assert not any(job["error"] for job in jobs)
    return jobs


def refusal(folder, words, *common):
    done = run(command(words, *common), folder)
    assert 0 < done.returncode < 128, done.stdout
    return done.stdout + (folder / "report").read_text()


@pytest.fixture
def ram(tmp_path):
    write_config(tmp_path / "bdevs.json", RAM)
    return tmp_path


def commands_of(page):
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return re.sub(r"^make .*\n", "", block)


def test_the_manual_s_fio_command(tmp_path):
    (config,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/fio.md").read_text(), re.DOTALL)
    (tmp_path / "bdevs.json").write_text(config)
    (tmp_path / "build").symlink_to(BUILD)
    done = run(["sh", "-ec", commands_of("fio.md")], tmp_path)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("issued rwts: total=8192,8192,0,0") == 2


def test_the_manual_s_example_program(tmp_path):
    (tmp_path / "lib").symlink_to(ROOT / "lib")
    (tmp_path / "build").mkdir()
    (tmp_path / "build/libringway.so").symlink_to(BUILD / "libringway.so")
    (tmp_path / "from.img").write_bytes(data := os.urandom(3 * MIB))
    blank_file(tmp_path / "to.img", 3)
    done = run(["sh", "-ec", commands_of("library.md")], tmp_path)
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "to.img").read_bytes() == data


def test_only_the_header_s_functions_are_exported():
    def exported(name):
        lines = run(["nm", "--dynamic", "--defined-only", name], BUILD).stdout.splitlines()
        return {line.split()[-1] for line in lines}

    header = re.sub(r"/\*.*?\*/", "", (ROOT / "lib/ringway.h").read_text(), flags=re.DOTALL)
    declared = set(re.findall(r"(ringway_\w+)\(", header))
    assert exported("libringway-config.so") == declared
    assert exported("libringway.so") == declared - {"ringway_configure"}


@pytest.mark.parametrize("kind", ["uring", "aio"])
def test_fio_s_own_engine_verifies_what_ours_wrote(tmp_path, kind):
    path = blank_file(tmp_path / "disk.img", 8)
    params = {"name": "disk", "filename": str(path)}
    write_config(tmp_path / "bdevs.json", (f"bdev_{kind}_create", params))
    work = f"--name=w --rw=randwrite --bsrange=512-64k --iodepth=16 --verify=crc32c {HALVES}"
    for job in fio(tmp_path, f"{work} --filename=disk"):
        assert job["read"]["io_bytes"] == job["write"]["io_bytes"] > 3 * MIB
    check = ["fio", *work.split(), "--filename=disk.img", "--verify_only"]
    assert run(check, tmp_path).returncode == 0

    with path.open("r+b") as file:
        file.seek(MIB)
        file.write(b"damage" * 20000)
    assert "verify" in refusal(tmp_path, f"{work} --filename=disk --verify_only")


def test_a_saved_configuration_with_volumes(start_daemon, tmp_path):
    config = saved_store(start_daemon, tmp_path)
    # The job that has the store's reactor hardly ever polls.
    idle = "--name=idle --filename=pool/frozen --rw=read --size=12k --thinktime=300ms"
    work = "--name=w --filename=pool/volume --rw=randwrite --bs=16k --iodepth=8 --numjobs=2"
    work += " --size=4m --offset_increment=4m --verify=pattern --verify_pattern=0x5a"
    jobs = fio(tmp_path, f"{idle} {work}")
    assert [job["read"]["io_bytes"] for job in jobs] == [12288, 4 * MIB, 4 * MIB]
    words = "--name=w --filename=pool/frozen --rw=write"
    assert "bdev 'pool/frozen' is read-only" in refusal(tmp_path, words)
    assert "is claimed by" in refusal(tmp_path, "--name=w --filename=file --rw=write")

    client = start_daemon("-c", config).client
    assert "Device or resource busy" in refusal(tmp_path, "--name=r --filename=pool/frozen")
    client.vhost_delete_controller("disk")
    assert client.bdev_lvol_read("pool/volume", 7 * MIB, 2 * MIB) == b"Z" * MIB + bytes(MIB)
    assert client.bdev_lvol_check_lvstore(lvs_name="pool")["damage_count"] == 0


def test_an_encrypted_volume_is_unlocked(start_daemon, tmp_path):
    (key := tmp_path / "key").write_bytes(os.urandom(32).hex().encode())
    key.chmod(0o600)
    daemon = start_daemon("-c", saved_store(start_daemon, tmp_path))
    daemon.client.bdev_lvol_create("pool", "secret", 4, thin_provision=True)
    daemon.client.bdev_lvol_encrypt("pool/secret", str(key))
    daemon.stop()
    work = "--name=j --filename=pool/secret --bs=64k --verify=pattern --verify_pattern=0x5a"
    (job,) = fio(tmp_path, f"{work} --rw=write --do_verify=0")
    assert fio(tmp_path, f"{work} --rw=read")[0]["read"]["io_bytes"] == job["write"]["io_bytes"] > 0
    assert b"Z" * 64 not in (tmp_path / "store.img").read_bytes()

    alone = shutil.copy(ENGINE, tmp_path)
    done = run([word.replace(str(ENGINE), alone) for word in command(work)], tmp_path)
    assert done.returncode > 0
    assert f"{tmp_path}/ringwayd" in done.stdout


def test_a_full_store_fails_the_job(start_daemon, tmp_path):
    config = saved_store(start_daemon, tmp_path)
    daemon = start_daemon("-c", config)
    daemon.client.bdev_lvol_resize("pool/volume", 128)
    daemon.stop()
    words = "--name=w --filename=pool/volume --rw=write:1020k --iodepth=4"
    assert "No space left" in refusal(tmp_path, words)


@pytest.fixture
def served(daemon, tmp_path):
    """A daemon's disk, which fio reaches over NBD. So the daemon can count and fail requests."""
    daemon.rpc(*RAM[:1], **RAM[1])
    daemon.rpc("test_fault_create", name="disk", base_bdev="ram")
    daemon.client.nbd_export_create("disk", daemon.dir / "nbd", writable=True)
    uri = f"nbd+unix:///?socket={daemon.dir / 'nbd'}"
    write_config(tmp_path / "bdevs.json", ("bdev_nbd_create", {"name": "disk", "uri": uri}))
    return daemon


def test_trims_flushes_and_durable_writes_reach_the_storage(served, tmp_path):
    def counters():
        return served.client.bdev_get_iostat("disk")["bdevs"][0]

    fio(tmp_path, "--name=t --filename=disk --rw=randtrim --bs=64k --size=1m --iodepth=4")
    assert (counters()["bytes_unmapped"], counters()["bytes_written"]) == (MIB, 0)
    write = "--name=w --filename=disk --rw=write --size=64k"
    for option, least in (("--fsync=1", 15), ("--fdatasync=1", 15), ("--end_fsync=1", 1)):
        before = counters()["num_flush_ops"]
        fio(tmp_path, f"{write} {option}")
        assert counters()["num_flush_ops"] - before >= least, option
    assert served.rpc("test_fault_get", name="disk")["fua_writes"] == 0
    fio(tmp_path, f"{write} --sync=1")
    assert served.rpc("test_fault_get", name="disk")["fua_writes"] == 16


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("read", "--rw=read --iodepth=8"),
        ("write", "--rw=write --iodepth=8"),
        ("discard", "--rw=trim"),
        ("flush", "--rw=write --fsync=4"),
        ("flush", "--rw=write --end_fsync=1"),
    ],
)
def test_a_failed_request_fails_the_job(served, tmp_path, op, words):
    served.rpc("test_fault_set", name="disk", fail=[op])
    assert "Input/output error" in refusal(tmp_path, f"--name=j --filename=disk --size=1m {words}")


def test_an_interrupt_ends_a_run_with_its_report(served, tmp_path):
    words = "--name=j --filename=disk --rw=randread --iodepth=8 --time_based --runtime=200"
    with subprocess.Popen(command(words), cwd=tmp_path) as process:
        try:
            stats = served.client.bdev_get_iostat
            wait_until(lambda: stats("disk")["bdevs"][0]["num_read_ops"] > 100, "fio to read")
            process.send_signal(signal.SIGINT)
            assert process.wait(DEADLINE) >= 0
        finally:
            process.kill()
    assert report(tmp_path)[0]["read"]["total_ios"] > 50


@pytest.mark.parametrize("option", ["", "--create_serialize=0", "--verify_async=2"])
def test_a_later_job_reads_what_an_earlier_wrote(ram, option):
    common = f"--filename=ram --iodepth=4 --bs=64k --verify=md5 {option}"
    jobs = fio(ram, f"{common} --name=w --rw=write --do_verify=0 --name=r --stonewall --rw=read")
    assert jobs[1]["read"]["io_bytes"] == jobs[0]["write"]["io_bytes"] == 8 * MIB


def test_one_job_on_several_bdevs_leaves_files_of_their_names_alone(tmp_path):
    split = ("bdev_split_create", {"base_bdev": "ram", "split_count": 2})
    write_config(tmp_path / "bdevs.json", RAM, split)
    (tmp_path / "ramp0").write_text("mine")
    (job,) = fio(tmp_path, "--name=j --filename=ramp0:ramp1 --rw=write --loops=2 --unlink=1")
    assert job["write"]["io_bytes"] == 16 * MIB
    refusal(tmp_path, "--name=j --filename=none:ramp0 --rw=write --unlink=1")
    assert (tmp_path / "ramp0").read_text() == "mine"


@pytest.mark.parametrize(
    ("common", "words", "complaint"),
    [
        ("--ringway_conf=bdevs.json", "--filename=ram", "add --thread"),
        ("--thread", "--filename=ram", "with --ringway_conf"),
        ("--thread --ringway_conf=absent", "--filename=ram", "configuration file 'absent'"),
        (None, "--filename=rom", "there is no bdev 'rom'; there are: ram"),
        (None, "--filename=rom --create_serialize=0", "there is no bdev 'rom'"),
        (None, "--filename=ram --bs=512", "multiples of 4096"),
        (None, "--filename=ram --numjobs=65", "the limit is 64"),
        (None, "--filename=ram --fsync_on_close=1", "use end_fsync"),
        (None, "--filename=ram --pre_read=1", "leave out pre_read"),
        (None, "--filename=ram --iomem=mmap", "conflicts"),
        (None, "--filename=ram --io_submit_mode=offload", "offloaded submit"),
        (None, "--filename=ram --name=k --filename=ram --ringway_conf=b", "same ringway_conf"),
    ],
)
def test_a_wrong_option_is_named(ram, common, words, complaint):
    assert complaint in refusal(ram, f"--name=j {words}", *filter(None, [common]))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"config":', '\n"config"', "bdevs.json: line 2, column 10: ':' expected"),
        ("bdev_malloc_create", "bdev_tape_create", "line 1: bdev_tape_create: Method not found"),
        ("4096", "4097", "line 1: bdev_malloc_create: Invalid parameters"),
    ],
)
def test_a_wrong_configuration_is_named_once(ram, old, new, complaint):
    config = ram / "bdevs.json"
    config.write_text(config.read_text().replace(old, new))
    done = run(command("--name=j --filename=ram --numjobs=2"), ram)
    assert done.returncode > 0
    assert done.stdout.count(complaint) == 1


def test_a_configuration_as_windows_saves_it(ram):
    config = ram / "bdevs.json"
    config.write_bytes(b"\xef\xbb\xbf// mine\r\n" + config.read_bytes() + b"\r\n")
    assert fio(ram, "--name=j --filename=ram --bs=1m")[0]["read"]["io_bytes"] == 8 * MIB


def test_the_benchmark_s_case(tmp_path):
    (chart,) = measure(tmp_path, "engines", "--seconds=0.02")["engines"]["charts"]
    assert grid(chart) == [(f"random {op}", n) for n in (1, 128) for op in ("read", "write")]
    assert len(contenders(chart)) == 6
    assert [(ratio["of"], ratio["to"]) for ratio in chart["points"][0]["ratios"]] == [
        ("ringway uring", "fio io_uring"),
        ("ringway aio", "fio libaio"),
        ("ringway null", "fio null"),
    ]
