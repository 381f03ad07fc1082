"""Accesses that differ only in their tensor: they take place together, at the same offsets."""

import ast
from collections.abc import Container

from codemods.triton.addresses import Addresses
from codemods.triton.values import Access, Op, Value

_ONE_OF_A_KIND = frozenset({Op.PARAM, Op.LOAD, Op.COUNTER, Op.CARRIED, Op.OPAQUE, Op.SUM})


class Twins:
    def __init__(self, addresses: Addresses, marked: Container[Value]) -> None:
        """Values are alike only if both are `marked`, or neither."""
        self._pointers, self._marked = addresses.pointers, marked
        self._numbers: dict[object, int] = {}
        self._known: dict[Value, int] = {}
        self._firsts: dict[object, Access] = {}

    def first(self, access: Access) -> Access:
        """The first that was asked about, of it and its twins."""
        key = (self._number(access.address), access.mask and self._number(access.mask), access.guard)
        return self._firsts.setdefault(key, access)

    def _number(self, value: Value) -> int:
        if value not in self._known:
            is_name = value.op is Op.SAME and (value.syntax is None or isinstance(value.syntax, ast.Name | ast.arg))
            if is_name:
                self._known[value] = self._number(value.args[0])
            else:
                self._known[value] = self._numbers.setdefault(self._structure(value), len(self._numbers))
        return self._known[value]

    def _structure(self, value: Value) -> object:
        if value.op is Op.PARAM and value in self._pointers:
            return "any tensor"
        if value.op in _ONE_OF_A_KIND:
            return value
        if value.op is Op.SAME:
            if not isinstance(value.syntax, ast.Subscript):
                return value
            return ast.dump(value.syntax.slice), self._number(value.args[0])
        return value.op, repr(value.data), value in self._marked, *map(self._number, value.args)
