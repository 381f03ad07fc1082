"""Small questions about Python's syntax trees."""

import ast
from collections.abc import Iterator

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LEAVES = frozenset({ast.Name, ast.Constant})
_SIMPLE = frozenset({ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.ImportFrom, ast.Import})


def walk(root: ast.AST) -> list[ast.AST]:
    """As `ast.walk`, less the contexts and operators, in a third of the time."""
    nodes = [root]
    for node in nodes:
        if type(node) not in _LEAVES:
            for name in node._fields:
                child = getattr(node, name, None)
                if type(child) is list:
                    nodes += [item for item in child if isinstance(item, ast.AST)]
                elif isinstance(child, ast.AST) and name not in ("ctx", "op"):
                    nodes.append(child)
    return nodes


def children(statement: ast.AST) -> Iterator[ast.stmt]:
    """The statements directly inside a compound statement."""
    for block in _BLOCKS:
        for child in getattr(statement, block, ()):
            if isinstance(child, ast.stmt):
                yield child
            else:
                yield from child.body


def scope_statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """Every statement of one scope, at any depth of `if`, `try` or loop."""
    for statement in children(scope):
        yield statement
        if type(statement) not in _SIMPLE and not isinstance(statement, SCOPES):
            yield from scope_statements(statement)


def bound_names(statement: ast.stmt) -> list[str]:
    if type(statement) is ast.Assign and len(statement.targets) == 1 and type(only := statement.targets[0]) is ast.Name:
        return [only.id]
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.Assign(targets=targets):
            pass
        case ast.AnnAssign(target=target) | ast.AugAssign(target=target) | ast.For(target=target):
            targets = [target]
        case _:
            return []
    nodes = (node for target in targets for node in walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def dotted(node: ast.expr) -> str:
    """`a.b.c` for a chain of attributes on a name, and "" for anything else."""
    if type(node) is ast.Name:
        return node.id
    return f"{owner}.{node.attr}" if type(node) is ast.Attribute and (owner := dotted(node.value)) else ""
