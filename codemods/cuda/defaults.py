"""Tests on a helper's template flag that its call leaves to the default."""

from codemods.cuda.declarations import Declared
from codemods.cuda.dependence import decided
from codemods.cuda.syntax import Syntax
from codemods.cuda.values import Op, Value

_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def settled(test: Value) -> bool | None:
    """What a test comes to, where constants, template arguments or their defaults decide it."""
    origin = test.origin
    if origin.op is Op.LOGIC and origin.data == "!":
        inner = settled(origin.args[0])
        return None if inner is None else not inner
    if origin.op is Op.SYMBOL and origin.data.constant and test.syntax:
        return _default(origin.data.key, test.syntax)
    return decided(test)


def _default(key: str, use: Syntax) -> bool | None:
    """A kernel's default says nothing of launches that are out of sight."""
    function = next((holder for holder in use.ancestors() if holder.kind == "function_definition"), None)
    template = function and function.parent
    if not (function and template and template.kind == "template_declaration") or "__global__" in function.text:
        return None
    name = Declared(function, function.get("declarator")).name
    for parameter in template["parameters"].children:
        default = parameter.get("default_value")
        if default and key == f"{name}:{Declared(parameter, parameter.get('declarator')).name}":
            return _TRUTH.get(default.text)
    return None
