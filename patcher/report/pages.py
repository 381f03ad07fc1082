"""A rule's page in the docs, for `kpatch explain` and for SARIF."""

import re
from importlib.resources import files

from codemods.rules import RULES
from patcher.errors import KpatchError


def page(rule: str) -> str:
    """Markdown: the rule's own page, and then its section of the page on C++."""
    if rule not in RULES:
        raise KpatchError(f"unknown rule {rule!r}; the rules are: {', '.join(RULES)}")
    section = _read("cuda").partition(f"\n## {rule}\n")[2].partition("\n## ")[0]
    return _read(rule) + (f"\n## In CUDA and HIP\n{section}" if section else "")


def without_links(markdown: str) -> str:
    """A link to another page leads nowhere outside docs/."""
    return re.sub(r"\[([^][]+)\]\([\w-]+\.md(?:#[\w-]+)?\)", r"\1", markdown)


def _read(name: str) -> str:
    return (files("patcher") / "docs" / f"{name}.md").read_text("utf-8")
