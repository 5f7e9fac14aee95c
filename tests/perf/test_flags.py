"""The command line."""

import pytest

from perf import tool


@pytest.mark.parametrize("args", [["--help"], ["vhost", "--help"], ["bdev", "-h"]])
def test_help_warns_that_writing_destroys_data(args):
    assert "DESTROYS DATA" in tool.text(*args)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "ringway-perf vhost [FLAGS] SOCKET..."),
        ("tape", "no command 'tape'"),
        ("vhost", "needs SOCKET..."),
        ("bdev", "needs SPEC"),
        ("bdev null --packed", "'bdev' has no flag --packed"),
        ("bdev null -z", "has no flag -z"),
        ("bdev null --depth", "--depth needs a value"),
        ("bdev null --depth 0", "--depth needs a whole number from 1"),
        ("bdev null --depth -1", "not '-1'"),
        ("bdev null --depth 4k", "not '4k'"),
        ("bdev null --block-size 4q", "--block-size needs a size"),
        ("bdev null --block-size 1000", "a multiple of 512"),
        ("bdev null --size 99999999999T", "--size needs a size"),
        ("bdev null --read-percent 101", "--read-percent needs a number"),
        ("bdev null --time 0", "--time needs a number above 0"),
        ("bdev null --time nan", "not 'nan'"),
        ("bdev null --count 1 --warmup 1", "--warmup goes with --time"),
        ("bdev null --verify --flush-percent 100", "nothing to check"),
        ("bdev null --cpumask [1023]", "CPU 1023 is not available"),
        ("vhost absent --watch 4194304", "there is no process"),
        ("vhost absent --ring-size 100", "a power of two"),
        ("vhost absent --ring-size 128 --no-indirect", "--ring-size of at least 192"),
    ],
)
def test_bad_flags_are_refused(line, message):
    assert message in tool.failure(*line.split(), status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bdev tape", "is none of null[:SIZE]"),
        ("bdev uring", "is none of null[:SIZE]"),
        ("bdev null nvme:nowhere", "PCI address"),
        ("bdev malloc:big", "not 'big'"),
        ("bdev aio:{folder}/absent", "No such file"),
        ("bdev malloc:64k --verify", "lower --block-size or --depth"),
        ("bdev null --depth 8192 --block-size 1G", "this machine's memory"),
        ("vhost {folder}/absent", "absent: cannot connect"),
        ("vhost {folder}/" + "x" * 108, "path has 1 to 107 bytes"),
    ],
)
def test_what_cannot_run_is_explained(tmp_path, line, message):
    assert message in tool.failure(*(word.format(folder=tmp_path) for word in line.split()))


@pytest.mark.parametrize(("name", "shown"), [('é "\\', 'é "\\'), ("caf\udce9", "caf?")])
def test_any_socket_path_gives_valid_json(rig, name, shown):
    rig.rpc("bdev_null_create", name="null", num_blocks=2048, block_size=512)
    rig.rpc("vhost_create_blk_controller", ctrlr="disk", dev_name="null")
    (link := rig.daemon.dir / name).symlink_to(rig.daemon.socket("disk"))
    (disk,) = tool.result("vhost", "--time=0.01", "--warmup=0", link)["disks"]
    assert disk["name"] == str(link.with_name(shown))
