"""Documents for `ringway apply`, and values, as people write and save them."""

import json
import re

import pytest

from ringway.desired import from_mapping, load
from ringway.desired.render import render
from ringway.errors import RefusedError
from ringway.units import MIB, exact_size, format_size, parse_count, parse_mebibytes, parse_size
from support.daemon import ROOT

TEXT = """\
# Größe
volumes:
  - name: pool/é
    size: 20 GiB
limits:
  - {bdev: pool/é, iops: 25k}
"""
MEANING = "volumes:\n  - {name: pool/é, size: 20G}\nlimits:\n  - {bdev: pool/é, iops: 25000}\n"
AS_JSON = {
    "volumes": [{"name": "pool/é", "size": 20 << 30, "thin": True}],
    "limits": [{"bdev": "pool/é", "iops": 25000}],
}


def meaning(data):
    return render(load(data.encode() if isinstance(data, str) else data, "f").items)


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("  ", "\N{NO-BREAK SPACE} ").replace(": ", ":\N{NO-BREAK SPACE}"),
        TEXT.replace("\n", " \t\n"),
        TEXT.replace("20 GiB", "20\N{NO-BREAK SPACE}gib").rstrip(),
        f"---\n{TEXT}disks:\ngroups: ~\n...\n---\n",
        "x-big: &big {size: 20G, name: x}\n" + TEXT.replace("size: 20 GiB", "<<: *big"),
        json.dumps(AS_JSON, indent="\t"),
        json.dumps(AS_JSON, separators=(",", ":"), ensure_ascii=False),
        MEANING,
    ],
    ids=lambda data: "",
)
def test_one_meaning_however_it_is_saved(data):
    assert meaning(data) == MEANING


@pytest.mark.parametrize(
    "name", ["no", "010", "null", "1e3", "1:30", "2024-01-01", "0x1F", "~", "😀"]
)
def test_a_name_stays_as_it_is_written(name):
    for text in (f"groups:\n- name: {name}", json.dumps({"groups": [{"name": name}]})):
        assert [key.name for key in load(text.encode()).items] == [name]
        assert [key.name for key in load(meaning(text).encode()).items] == [name]


@pytest.mark.parametrize("name", [False, 8, 1.5])
def test_a_name_that_another_parser_has_spoiled_is_refused(name):
    document = {"groups": [{"name": name}]}
    with pytest.raises(RefusedError, match=r"groups\[0\]: name: it must be text; put it in quotes"):
        from_mapping(document)
    with pytest.raises(RefusedError, match="line 4: name: it must be text"):
        meaning(json.dumps(document, indent=1))


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MISTAKES = [
    (TEXT.replace("size", "szie"), "line 4: 'szie' is not known here; did you mean 'size'?"),
    (TEXT.replace("limits", "limit"), "line 5: 'limit' is not known here; did you mean 'limits'?"),
    (TEXT.replace("20 GiB", "20"), "line 4: size: give a unit"),
    (TEXT.replace("20 GiB", "20 gb"), "line 4: size: 'gb' is ambiguous; write G or GiB for"),
    (f"```yaml\n{TEXT}```", "line 1: this is a fence from Markdown"),
    ('{\n  // mine\n  "disks": []\n}', "line 2: this is a comment that JSON forbids"),
    (TEXT + "disks: [{name: a, bdev: b, serial: ' x'}]", "line 7: serial: write up to 20"),
    (TEXT + "disks: [{name: a, bdev: b, labels: a=b}]", "line 7: labels must be a mapping"),
    (TEXT + "disks: [{name: a, bdev: b, labels: {ringway/x: y}}]", "Ringway's own marks"),
    (TEXT.replace("20 GiB", "[1]"), "line 4: size: write a size"),
    (TEXT.replace("name: pool/é", "name: é"), "line 3: name: write STORE/VOLUME"),
    (TEXT.replace("    size", "\tsize"), "line 4, column 1: YAML does not allow a tab"),
    (TEXT.replace("25k}", "25k"), "from line 6"),
    (TEXT.replace("25k", "'{{ iops }}'"), "line 6: iops: write a whole number"),
    (TEXT.replace("25k", "{{ iops }}"), "line 6: a key must be a word; is this a template"),
    (TEXT.replace("25k", "!!python/object/apply:os.getpid []"), "line 6: tags are not supported"),
    (TEXT.replace("25k", ""), "line 6: iops has no value, as from a template's variable"),
    (TEXT.replace("25k", '""'), "line 6: iops has no value"),
    (TEXT.replace("20 GiB", "~"), "line 4: size has no value"),
    (TEXT + "disks:\n- name: a\n  bdev: b\n  readonly:\n", "line 10: readonly has no value"),
    ('{"disks": [{"name": "a", "bdev": "b", "owner": null}]}', "line 1: owner has no value"),
    ('{"disks": [{"name": "a", "bdev": "b", "mode": 432}]}', "line 1: mode: write three octal"),
    (TEXT.replace("iops: 25k", "bandwidth: 1Gb"), "line 6: bandwidth: that reads as bits"),
    (TEXT.replace("iops: 25k", "bandwidth: 1 Gbit/s"), "bandwidth: that reads as bits"),
    (TEXT + "volumes: []", "line 7: 'volumes' is also on line 2"),
    (
        TEXT + "  - {bdev: pool/é}",
        "line 7: limits of 'pool/é': it is declared twice; see also line 6",
    ),
    (TEXT + "---\ndisks: []", "line 8: a second document"),
    (TEXT + "disks:\n  vm1: {bdev: a}", "line 7: disks must be a list"),
    (TEXT + "disks: [vm1]", "line 7: entry 1 of disks must be a mapping"),
    (TEXT + "disks: [{name: a}]", "line 7: a blk entry needs 'bdev'"),
    (TEXT + "disks: [{name: a, bdev: /dev/sda}]", "line 7: bdev: this takes a bdev's name"),
    (TEXT + "disks: [{name: a, type: scsi, luns: [{target: 255, bdev: b}]}]", "from 0 to 254"),
    (TEXT + "bdevs:\n- {name: a, size: 1M, type: }", "line 8: type must be one of"),
    (TEXT + "bdevs:\n- {name: a, type: aio, path: a.img}", "line 8: path: write the whole path"),
    (TEXT + 'groups: [{name: "\\ud800"}]', "line 7: an escape here is half"),
    (TEXT + "x-a: &a [*a]", "line 7: this alias has no anchor"),
    (TEXT + "\0", "line 7: there is a control character"),
    (TEXT.encode("latin-1"), "line 1: this is not UTF-8"),
    ('x-a: "\\UFFFFFFFF"', "escape"),
    ("- a", "line 1: it is not a mapping"),
    ("# nothing", "it is empty"),
    (BOMB, "over 200,000 values"),
    ("[" * 100_000, "line 1: this is nested deeper"),
    ('{"x-a": ' + "9" * 5000 + ', "disks": 1}', "line 1: disks must be a list"),
    (b"#" * (MIB + 1), "larger than the limit of 1 MiB"),
]


@pytest.mark.parametrize(("data", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_reported_with_its_line(data, message):
    with pytest.raises(RefusedError) as caught:
        meaning(data)
    assert message in str(caught.value)


def test_all_mistakes_are_reported_at_once_up_to_a_screenful():
    with pytest.raises(RefusedError, match=r"(?s)line 2: .*line 21: .*\nand 30 more$"):
        meaning("groups:\n" + "- {iops: 1}\n" * 50)


def test_each_document_in_the_manual_is_read():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    examples = re.findall(r"(?s)```yaml\n((?:bdevs|stores|quotas|volumes|disks):.*?)```", pages)
    assert len(examples) > 5
    assert all(load(example.encode(), example).items for example in examples)


def test_an_endless_file_is_refused(op):
    op.refused("apply /dev/zero", "larger than the limit")


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "20G", 20 << 30),
        (parse_size, "20 Gi", 20 << 30),
        (parse_size, "1.5t", 3 << 39),
        (parse_size, "500 GB", 500 * 10**9),
        (parse_size, "1,048,576", MIB),
        (parse_size, "010M", 10 * MIB),
        (parse_count, "25K", 25_000),
        (parse_count, "1.5M", 1_500_000),
        (parse_count, "25_000", 25_000),
        (parse_count, "25,000", 25_000),
        (parse_mebibytes, "200 MiB/s", 200 * MIB),
        (parse_mebibytes, "200MB/s", 191 * MIB),
        (parse_mebibytes, "1GB", 954 * MIB),
        (parse_mebibytes, "0", 0),
    ],
)
def test_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (
            parse_size,
            [
                "",
                "0",
                "-1G",
                "20",
                "1,5G",
                "1,500G",
                "2E",
                "1e9",
                "nan",
                "G",
                "\N{FULLWIDTH DIGIT TWO}G",
                True,
            ],
        ),
        (parse_count, ["1.5", "25.000", "1,5k", "1G", "-1", "9" * 5000, None]),
        (parse_mebibytes, ["200", "100K", "100 Mb/s", "1Gbps", "1Gib", "1gb", "fast"]),
    ],
)
def test_values_that_are_wrong_or_ambiguous(parse, texts):
    for text in texts:
        with pytest.raises(ValueError, match=r"\w+ \w+"):
            parse(text)


def test_sizes_are_written_back():
    assert [format_size(n) for n in (0, 1023, 1020 * MIB, 3 << 29)] == [
        "0 B",
        "1023 B",
        "1020 MiB",
        "1.5 GiB",
    ]
    assert all(parse_size(exact_size(n)) == n for n in (1, 512, 10**9, 3 << 29, 1 << 60))
