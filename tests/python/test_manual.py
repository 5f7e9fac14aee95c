"""The manual's links lead somewhere, and the programs accept the commands that it shows."""

import inspect
import json
import os
import re
import subprocess
from urllib.parse import unquote, urlsplit

import click
import pytest

from python.manual import BLOCKS, PAGES, commands
from ringway import Client
from ringway.cli import main
from support.daemon import BUILD, ROOT, SANITIZED, built
from support.waiting import DEADLINE

# The manual is read without the project's tracker, and away from where it was written.
PRIVATE = re.compile(
    r"\bissues? #?\d|(?<![\w.&])#\d+(?![\w-])|\b(?:this|last|earlier|next) session\b"
    r"|(?<![\w.])/(?:work\b|home/\w|tmp/\w)",
    re.IGNORECASE,
)


def shown(program):
    """The page and the arguments of each run of this program in a block of shell code."""
    found = [
        (block.page, words[1:])
        for block in BLOCKS
        for line in block.lines
        for words in commands(line)
        if words[0] == program
    ]
    assert found, f"the manual never runs {program}"
    return found


def refusals(check, cases):
    """All at once, so that one run shows each line that needs mending."""
    return [f"{page}: {words}: {fault}" for page, words in cases if (fault := check(words))]


def target_of(page, link):
    path = unquote(urlsplit(link).path)
    return (page.path.parent / path).resolve() if path else page.path


def test_every_link_and_anchor_resolves():
    anchors = {page.path: page.anchors for page in PAGES.values()}

    def resolves(page, link):
        target, fragment = target_of(page, link), urlsplit(link).fragment
        return fragment in anchors.get(target, ()) if fragment else target.exists()

    links = [(p, link) for p in PAGES.values() for link in p.links if not urlsplit(link).scheme]
    assert len(links) > 300
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"]
    listed = {target_of(readme, link) for link in readme.links}
    assert [path.name for path in (ROOT / "docs").glob("*.md") if path not in listed] == []


def test_no_page_names_an_issue_or_a_private_path():
    assert [(p.name, found) for p in PAGES.values() for found in PRIVATE.findall(p.text)] == []


def parse(words):
    """Parse as `ringway` does, and run nothing. Returns the verb's context."""
    context = main.make_context("ringway", words_before_verb(words), resilient_parsing=True)
    words = words[len(words_before_verb(words)) :]
    while isinstance(context.command, click.Group):
        name, command, words = context.command.resolve_command(click.Context(main), words)
        is_group = isinstance(command, click.Group)
        context = command.make_context(
            name, [] if is_group else words, context, resilient_parsing=is_group
        )
    return context


def words_before_verb(words):
    """Each option of `ringway` itself takes one value."""
    options = {name for parameter in main.params for name in parameter.opts}
    count = 0
    while words[count] in options:
        count += 2
    return words[:count]


def fault_of_call(method, params):
    """The client's wrappers are generated from the daemon's tables."""
    if not hasattr(Client, method):
        return "there is no such method"
    try:
        inspect.signature(getattr(Client, method)).bind(None, **params)
    except TypeError as error:
        return str(error)
    return None


def fault_of_command(words):
    try:
        context = parse(words)
    except click.UsageError as error:
        return error.format_message()
    if context.info_name == "rpc":
        return fault_of_call(context.params["method"], json.loads(context.params["params"]))
    return None


@pytest.fixture
def any_file(monkeypatch):
    """The files that an example names need not exist."""
    for kind in (click.File, click.Path):
        monkeypatch.setattr(kind, "convert", lambda self, value, *_: value)


def test_every_command_parses(any_file):
    assert refusals(fault_of_command, shown("ringway")) == []


@pytest.mark.parametrize(
    "line",
    [
        "ringway volumes list",
        "ringway volume lists",
        "x=$(sudo ringway volume list --all) && true",
        "ringway volume grow pool/vm1",
        "ringway volume grow pool/vm1 much",
        "ringway -s rpc.sock rpc bdev_get_bdev",
        """ringway rpc bdev_get_bdevs '{"bdev": "a"}' >out""",
        """ringway rpc bdev_uring_create '{"name": "a"}'""",
    ],
)
def test_a_wrong_command_is_noticed(line):
    (words,) = (words for words in commands(line) if words[0] == "ringway")
    assert fault_of_command(words[1:])


def fault_of_mention(words):
    """Running text names a verb and some options, and may leave the arguments out."""
    command = main
    while isinstance(command, click.Group) and words and re.fullmatch(r"[a-z][\w-]*", words[0]):
        command, words = command.get_command(None, words[0]), words[1:]
        if not command:
            return "there is no such verb"
    known = {name for p in command.params for name in (*p.opts, *p.secondary_opts)}
    return {word for word in words if re.fullmatch(r"--[a-z-]+", word)} - known - {"--help"}


def test_the_text_names_real_verbs_and_options():
    spans = [(page.name, span.split()) for page in PAGES.values() for span in page.spans]
    mentions = [(name, words[1:]) for name, words in spans if words[:1] == ["ringway"]]
    assert len(mentions) > 100
    assert refusals(fault_of_mention, mentions) == []


def test_the_page_of_the_command_has_every_verb():
    named = {span.split()[0] for span in PAGES["docs/cli.md"].spans if span.strip()}
    assert set(main.list_commands(None)) - named == set()


def fault_of_flags(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    return done.returncode and (done.stderr or done.returncode)


def test_the_daemon_takes_every_flag():
    """It reads the flags in order, and ends at --version."""

    def check(words):
        words = [str(os.getgid()) if word == "kvm" else word for word in words]
        return fault_of_flags(built(SANITIZED), *words, "--version")

    assert check(["--state-folder", "state"])
    assert refusals(check, shown("ringwayd")) == []


def test_the_load_generator_takes_every_flag():
    """It reads all flags before it heeds --help."""

    def check(words):
        return fault_of_flags(built(BUILD / "asan" / "ringway-perf"), *words, "--help")

    assert check(["vhost", "--deep", "1"])
    assert refusals(check, shown("ringway-perf")) == []


def test_spdks_client_is_given_real_methods():
    def check(words):
        method = words[2] if words[0] == "-s" else words[0]
        is_the_clients_own = method in ("save_config", "load_config")
        return not (is_the_clients_own or hasattr(Client, method)) and "there is no such method"

    assert refusals(check, shown("spdk-rpc")) == []
