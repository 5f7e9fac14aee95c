"""Reads the project's Markdown: its anchors, its links and the shell commands that it shows."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from markdown_it import MarkdownIt

from support.daemon import ROOT

OPERATORS = {";", "&", "&&", "||", "|", "(", ")"}
REDIRECTIONS = {"<", ">", ">>"}


@dataclass(frozen=True)
class Block:
    """Shell code. `anchor` is that of the heading above it, and each line is a whole command."""

    page: str
    anchor: str
    lines: tuple


class Page:
    def __init__(self, name):
        self.name, self.path = name, ROOT / name
        self.text = self.path.read_text()
        self.anchors, self.links, self.spans, self.blocks = [], [], [], []
        self._titles = Counter()
        tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        for before, token in pairwise(tokens):
            parts = token.children or []
            self.links += [p.attrs[key] for p in parts for key in ("href", "src") if key in p.attrs]
            self.spans += [part.content for part in parts if part.type == "code_inline"]
            if before.type == "heading_open":
                self._add_anchor("".join(part.content for part in parts))
            if token.type == "fence" and (lines := shell_lines(token.info, token.content)):
                self.blocks.append(Block(name, self.anchors[-1], lines))

    def _add_anchor(self, title):
        """As GitHub derives it."""
        anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        earlier = self._titles[anchor]
        self._titles[anchor] += 1
        self.anchors.append(f"{anchor}-{earlier}" if earlier else anchor)


def shell_lines(language, text):
    """Whole scripts are left to the tests that run them, in tests/images/."""
    if language != "sh":
        return tuple(re.findall(r"^\$ (.*)", text, re.MULTILINE))
    if text.startswith("#!"):
        return ()
    lines = re.sub(r"\\\n|(?<=&&)\n", " ", text).splitlines()
    return tuple(line for line in lines if line.strip() and not line.startswith("#"))


def commands(line):
    """The words of each simple command in a line, without sudo, redirections and folders."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    found = [[]]
    for word in lexer:
        if word in REDIRECTIONS:
            next(lexer)
        elif word in OPERATORS:
            found.append([])
        elif found[-1]:
            found[-1].append(word)
        elif word != "sudo" and not re.match(r"\w+=", word):
            found[-1].append(word.removeprefix("build/"))
    return [words for words in found if words]


NAMES = ["README.md", "CHANGELOG.md", "ansible/README.md"]
NAMES += sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))
PAGES = {name: Page(name) for name in NAMES}
BLOCKS = [block for page in PAGES.values() for block in page.blocks]
