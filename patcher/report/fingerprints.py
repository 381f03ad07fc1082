"""Names for findings that outlast changes to the code around them."""

import ast
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from codemods.findings import Finding
from codemods.project import Project, is_cpp
from codemods.source import Source
from patcher.report.paths import shown


def fingerprints(project: Project, findings: Sequence[Finding], root: Path) -> Iterator[str]:
    """From the rule, file, kernel and statement, and a count that tells equal statements apart.

    Code scanning stores these, so a change to the recipe reopens every alert that was dismissed. That is why the
    message is left out.
    """
    seen = Counter[str]()
    for finding in findings:
        statement = (_cpp_statement if is_cpp(finding.path) else _python_statement)(project, finding)
        key = json.dumps([finding.rule, shown(finding.path, root), finding.kernel, "".join(statement.split())])
        seen[key] += 1
        yield f"{hashlib.sha256(key.encode()).hexdigest()[:16]}:{seen[key]}"


def _python_statement(project: Project, finding: Finding) -> str:
    """Of a loop or a branch, only the head."""
    module = project.module(finding.path)
    assert module is not None
    source: Source = module.source
    offset = source.line_start(finding.line) + finding.column - 1
    node: ast.AST = module.tree
    statement = node
    while inner := [child for child in ast.iter_child_nodes(node) if _holds(source, child, offset)]:
        node = inner[0]
        statement = node if isinstance(node, ast.stmt) else statement
    # Python's releases differ in where they put parentheses.
    return re.sub(r"[()]", "", ast.unparse(statement).partition("\n")[0])


def _holds(source: Source, node: ast.AST, offset: int) -> bool:
    if isinstance(node, ast.stmt):
        start, end = source.span(node)
        return start <= offset < end
    return not isinstance(node, ast.expr) and any(_holds(source, child, offset) for child in ast.iter_child_nodes(node))


def _cpp_statement(project: Project, finding: Finding) -> str:
    """From the finding on, since what stands before it may be a directive or the head of a branch."""
    file = project.sources.file(finding.path)
    offset = file.source.line_start(finding.line) + finding.column - 1
    return re.split(r"[;{}]|\n[ \t]*#", file.bare[offset:], maxsplit=1)[0].replace("\\", "")
