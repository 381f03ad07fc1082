"""Which expression a launch site passes for each parameter."""

import ast
import itertools

from codemods.triton.launches import Launch


def argument_nodes(launch: Launch) -> dict[str, ast.expr]:
    """Those given by keyword, and by position up to the first `*args`."""
    assert launch.site is not None
    call, parameters = launch.site.call, launch.kernel.parameters
    positional = itertools.takewhile(lambda node: not isinstance(node, ast.Starred), call.args)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg and keyword.arg in parameters}
    return dict(zip(parameters, positional, strict=False)) | keywords
