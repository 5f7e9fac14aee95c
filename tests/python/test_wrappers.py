"""The wrappers and the reference, which `make methods` generates."""

import inspect
import re
from pathlib import Path

import pytest

from codegen import model, wrappers
from codegen.__main__ import generate
from ringway import Client
from support.daemon import BUILD

DUMP_TABLES = BUILD / "asan" / "dump-tables"
RELEASED = (Path(__file__).parent / "data" / "released_signatures.txt").read_text().splitlines()


def test_what_is_committed_is_up_to_date():
    stale = [str(path) for path, text in generate(DUMP_TABLES).items() if path.read_text() != text]
    assert not stale, "run `make methods`"


def test_the_client_has_every_method():
    methods, _ = model.load(DUMP_TABLES)
    assert len(methods) > 100
    assert [method.name for method in methods if not hasattr(Client, method.name)] == []


def test_a_method_with_no_comment_is_refused(tmp_path):
    with pytest.raises(model.DescriptionError, match=r"bdev_get_bdevs, .* must stand right above"):
        model.load(DUMP_TABLES, tmp_path)


def positional(signature):
    return [p.name for p in signature.parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_signature_still_holds(line):
    name, arguments, result = re.fullmatch(r"(\w+)\((.*)\) -> (.*)", line).groups()
    old = inspect.signature(eval(f"lambda {arguments}: None"))
    new = inspect.signature(getattr(Client, name))
    assert positional(new)[: len(positional(old))] == positional(old)
    for was in old.parameters.values():
        if was.kind != was.VAR_KEYWORD:
            now = new.parameters[was.name]
            assert was.default in (was.empty, now.default)
    added = [p for p in new.parameters.values() if p.name not in old.parameters]
    assert all(p.default is not p.empty for p in added)
    shown = re.sub(r"[\w.]+\.", "", inspect.formatannotation(new.return_annotation))
    # These two give a job only if they are asked to, with a parameter that is new.
    assert shown == result or (result, shown) == ("None", "Job | None")


def example(comment):
    rows = [("name", "string", True), ("size", "integer", False), ("from", "any", False)]
    params = {row[0]: model.Param(*row) for row in rows}
    method = model.Method("thing_make", params, off=[], ignored=[])
    model.describe(method, comment)
    return method


def test_a_new_method_s_wrapper_sends_what_it_is_given():
    comment = """
     * Make a thing.
     *
     * @param name (path)
     * @param from (list of strings): Its parts
     * @returns list[Job]: the jobs
     * @python size=8, *, from as parts
    """
    module = {}
    exec(wrappers.render([example(comment)]), module)
    client = module["Methods"]("unused")
    client.call = lambda method, **params: (method, params)
    assert client.thing_make(name=Path("/a"), parts=("x", "y")) == (
        "thing_make",
        {"name": "/a", "size": 8, "from": ["x", "y"]},
    )


@pytest.mark.parametrize(
    ("comment", "complaint"),
    [
        ("@param size: Bytes", "must start by saying"),
        ("Make it.\n@param colour: Red", "no parameter 'colour'"),
        ("Make it.\n@param size (path)", "parsed as integer"),
        ("Make it.\n@return str: it", "is none of"),
        ("Make it.\n@python colour", "names no parameter"),
        ("Make it.", "rename 'from'"),
    ],
)
def test_a_comment_that_disagrees_with_the_table_is_refused(comment, complaint):
    with pytest.raises(model.DescriptionError, match=complaint):
        wrappers.render([example(comment)])
