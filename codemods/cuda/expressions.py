"""Reading expressions into values."""

import re
from abc import ABC, abstractmethod
from dataclasses import replace

from codemods.cuda import types
from codemods.cuda.declarations import Declared, Function, is_alias
from codemods.cuda.state import LISTS, Place, State, orderings
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import BOOL, INT, SIZE, UNKNOWN, UNSIGNED, Kind, Type, common, pointer_to
from codemods.cuda.values import Callee, Condition, Op, Symbol, Value, Variable, roots

BUILTINS = ("threadIdx", "blockIdx", "blockDim", "gridDim")
_OPERATORS = {"+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "/": Op.DIV, "%": Op.MOD, "<<": Op.SHL, ">>": Op.SHR, "&": Op.AND}
_OPERATORS |= dict.fromkeys(("|", "^"), Op.BITS) | dict.fromkeys(("&&", "||"), Op.LOGIC)
_SPELLED = {"and": "&&", "or": "||", "not": "!"}
_NAMES = ("identifier", "qualified_identifier", "template_function", "type_identifier", "template_type")
_LIMITS = {"UINT16_MAX": 2**16 - 1, "USHRT_MAX": 2**16 - 1, "INT_MAX": 2**31 - 1, "INT32_MAX": 2**31 - 1}
_LIMITS |= {
    "UINT_MAX": 2**32 - 1,
    "UINT32_MAX": 2**32 - 1,
    "warpSize": 32,
    "true": 1,
    "false": 0,
    "nullptr": 0,
    "NULL": 0,
}
_GROUP_QUERIES = {"group_index": "blockIdx", "thread_index": "threadIdx", "group_dim": "blockDim"}
_GROUP_QUERIES |= {"dim_threads": "blockDim", "block_index": "blockIdx", "dim_blocks": "gridDim"}
_HIP_BUILTIN = re.compile(r"hip(ThreadIdx|BlockIdx|BlockDim|GridDim)_([xyz])")
_MAX_CONSTANT_DEPTH = 10


class Expressions(State, ABC):
    extents: dict[str, list[Value]]
    """The launch's "grid" and "block", where it is known."""
    _constant_depth = 0

    @abstractmethod
    def call(self, syntax: Syntax) -> Value: ...

    @abstractmethod
    def assembly(self, syntax: Syntax) -> Value: ...

    @abstractmethod
    def construct(self, type_: Type, arguments: list[Syntax], syntax: Syntax) -> Value: ...

    @abstractmethod
    def subscript(self, owner: tuple[Place | Value, Value], index: Value, syntax: Syntax) -> Place | Value | None:
        """None unless it is an overloaded `[]` that is understood."""

    @abstractmethod
    def case(self, name: Syntax, block: list[Syntax]) -> Value: ...

    def value(self, syntax: Syntax) -> Value:
        match syntax.kind:
            case "number_literal":
                return self._literal(syntax)
            case "true" | "false" | "null":
                return self.number(_LIMITS[syntax.text], syntax)
            case "parenthesized_expression" | "condition_clause" | "comma_expression":
                return [self.value(child) for child in syntax.children][-1]
            case "binary_expression":
                return self._binary(syntax)
            case "unary_expression":
                return self._unary(syntax)
            case "assignment_expression" | "update_expression":
                return self._assignment(syntax)
            case "conditional_expression":
                return self._conditional(syntax)
            case "cast_expression":
                return self.cast(self.type_of(syntax["type"]), self.value(syntax["value"]), syntax)
            case "sizeof_expression":
                return self._size_of(syntax)
            case "call_expression":
                return self.call(syntax)
            case "gnu_asm_expression":
                return self.assembly(syntax)
            case "compound_literal_expression":
                return self.construct(self.type_of(syntax["type"]), syntax["value"].children, syntax)
            case "initializer_list":
                return self.new(Op.LIST, [self.value(child) for child in syntax.children], UNKNOWN, syntax)
            case "initializer_pair":
                return self.value(syntax["value"])
            case "lambda_expression":
                return self.new(Op.FUNCTION, (), UNKNOWN, syntax, Callee("", (), closure=replace(self.frame)))
            case "pointer_expression" if syntax["operator"].text == "&":
                return self._address(syntax)
            case "parameter_pack_expansion":
                return self.value(syntax["pattern"])
            case "type_descriptor":
                return self._type_or_value(syntax)
        found = self.place(syntax)
        return found if isinstance(found, Value) else self.read(found, syntax)

    def type_of(self, syntax: Syntax | None) -> Type:
        return self.types.spelled(syntax, self.frame.types)

    def opaque(self, syntax: Syntax, name: str, args: list[Value], type_: Type = UNKNOWN) -> Value:
        return self.new(Op.CALL, args, type_, syntax, Symbol(f"{self.frame.function.name}:{syntax.compact}", [name]))

    def place(self, syntax: Syntax) -> Place | Value:
        """A value for what cannot be assigned to."""
        match syntax.kind:
            case kind if kind in _NAMES:
                return self.case(syntax, block) if (block := syntax.repeated) else self._name(syntax)
            case "this":
                return self.frame.this or self.opaque(syntax, "this", [])
            case "field_expression":
                return self._field(syntax)
            case "subscript_expression":
                return self._subscripted(syntax, is_target=False)
            case "pointer_expression" if syntax["operator"].text == "*":
                if syntax["argument"].kind == "this":
                    return self.place(syntax["argument"])
                return self._element(self.value(syntax["argument"]), None, syntax)
            case "parenthesized_expression" if len(syntax.children) == 1:
                return self.place(syntax.children[0])
            case kind if kind in _COMPUTED:
                return self.value(syntax)
        return self.opaque(syntax, "", [])

    def _subscripted(self, syntax: Syntax, is_target: bool) -> Place | Value:
        owner, indices = self.operand(syntax["argument"]), syntax["indices"].children
        index = self.value(indices[-1]) if indices else None
        if index and isinstance(array := owner[0], Place) and array.is_integer_array_field:
            held = self.element(array, index.number, syntax)
            _note_index(array.variable, index)
            if is_target and (held or not self.on_device):
                return array.element(index.number)
            if held:
                return held
        overloaded = self.subscript(owner, index, syntax) if index and self.on_device else None
        return overloaded or self._element(owner[1], index, syntax)

    def operand(self, syntax: Syntax) -> tuple[Place | Value, Value]:
        """What a reference would bind to, and the value."""
        found = self.place(syntax)
        return found, found if isinstance(found, Value) else self.read(found, syntax)

    def _target(self, syntax: Syntax) -> Place | Value:
        """What is assigned to, or has its address taken. A call can only be that if it returns a reference."""
        found = (
            self._subscripted(syntax, is_target=True) if syntax.kind == "subscript_expression" else self.place(syntax)
        )
        if isinstance(found, Place) or syntax.kind not in ("call_expression", "subscript_expression"):
            return found
        load = (found.args[0] if found.op is Op.MERGE else found).origin
        return Place(address=load.args[0], type=load.type) if load.op is Op.LOAD else found

    def _literal(self, syntax: Syntax) -> Value:
        text = syntax.text.lower().replace("'", "")
        whole = re.fullmatch(r"(-?(?:0x[\da-f]+|0b[01]+|\d+))([ulz]*)", text)
        if not whole:
            digits = re.match(r"-?[\d.]+(?:e[-+]?\d+)?", text)
            return self.new(Op.NUMBER, (), types.FLOAT, syntax, float(digits[0]) if digits else 1.0)
        number = int(whole[1], 0 if re.match("-?0[xb]", text) else 10)
        wide = "l" in whole[2] or number >= 2**32
        return self.new(Op.NUMBER, (), Type(Kind.INTEGER, 64 if wide else 32, "u" not in whole[2]), syntax, number)

    def _name(self, syntax: Syntax) -> Place | Value:
        name, plain = syntax.last_name.text, syntax.kind != "qualified_identifier"
        if plain and (known := self.frame.names.get(name)):
            return known if isinstance(known, Place) else Place(known, type=known.type)
        this = self.frame.this
        if plain and this and self.types.has_field(this.type, name):
            return self._member(this, name, syntax)
        if name in _LIMITS:
            return self.number(_LIMITS[name], syntax)
        if hip := _HIP_BUILTIN.fullmatch(name):
            return self.builtin(hip[1][0].lower() + hip[1][1:], "xyz".index(hip[2]), syntax)
        if name in BUILTINS and self.on_device:
            return self.struct(types.DIM3, {a: self.builtin(name, i, syntax) for i, a in enumerate("xyz")}, syntax)
        found = self.types.lookup(name, syntax) if name.isidentifier() else []
        if functions := [item for item in found if isinstance(item, Function)]:
            return self.new(Op.FUNCTION, (), UNKNOWN, syntax, Callee(name, functions, self.template_values(syntax)))
        return self._global(name, [i for i in found if isinstance(i, Declared) and not is_alias(i)], syntax)

    def template_values(self, syntax: Syntax) -> list[Value]:
        arguments = syntax.template_arguments
        return [self.value(argument) for argument in arguments.children] if arguments else []

    def _global(self, name: str, found: list[Declared], syntax: Syntax) -> Place | Value:
        scope = self.type_of(syntax.get("scope")).struct
        found = [item for item in found if scope and scope.syntax.holds(item.declaration)] or found
        type_ = self.types.of(found[0], {}) if found else UNKNOWN
        initializers = {item.initializer.compact if item.initializer else "" for item in found}
        fixed = bool(found) and (found[0].has("const", "constexpr") or found[0].declaration.kind == "enumerator")
        if fixed and len(initializers) == 1 and found[0].initializer and self._constant_depth < _MAX_CONSTANT_DEPTH:
            frame, self.frame = self.frame, replace(self.frame, names=type(self.frame.names)(), this=None)
            self._constant_depth += 1
            try:
                value = self.value(found[0].initializer)
            finally:
                self.frame, self._constant_depth = frame, self._constant_depth - 1
            if symbol := value.symbol:
                symbol.names.append(name)
            return self.new(Op.READ, [value], type_ if type_.kind is Kind.INTEGER else value.type, syntax, CONSTANT)
        # Inside a constant's initializer, a name that is not found is a template's parameter.
        fixed |= not found and self._constant_depth > 0
        constant = fixed or syntax.kind != "identifier" or bool(re.match(r"k[A-Z]|[A-Z][A-Z_\d]+$", name))
        if found and not fixed and not type_.is_pointer and self.on_device:
            address = self.symbol(name, name, pointer_to(type_), syntax)
            return Place(address=address, type=type_)
        type_ = INT if constant and type_.kind in (Kind.UNKNOWN, Kind.AUTO) else type_
        key = syntax.compact if constant or found else f"{self.frame.function.name}:{name}"
        return self.symbol(key, name, type_, syntax, constant=constant)

    def _type_or_value(self, syntax: Syntax) -> Value:
        """A template's argument, which the grammar takes for a type whenever it could be one."""
        inner, type_ = syntax["type"], self.type_of(syntax)
        name = inner.last_name.text
        if type_.kind is Kind.UNKNOWN and inner.kind in _NAMES and name not in self.frame.types:
            return self.value(inner)
        return self.new(Op.TYPE, (), type_, syntax)

    def builtin(self, name: str, axis: int, syntax: Syntax) -> Value:
        extents = self.extents.get("block" if name in ("threadIdx", "blockDim") else "grid")
        value = self.new(Op.BUILTIN, extents[axis : axis + 1] if extents else (), UNSIGNED, syntax, (name, axis))
        for own, limit in (pair for c in self.conditions for pair in orderings(c.value, c.holds)):
            if own.origin.op is Op.BUILTIN and own.origin.data == (name, axis) and limit.number:
                value = self.new(Op.GUARD, [value, limit], UNSIGNED, syntax)
        return value

    def _field(self, syntax: Syntax) -> Place | Value:
        owner, name = syntax["argument"], syntax.last_name.text
        query = owner["function"].last_name.text if owner.kind == "call_expression" else ""
        is_builtin = (owner.text in BUILTINS and owner.text not in self.frame.names) or query in _GROUP_QUERIES
        if self.on_device and is_builtin and name in ("x", "y", "z"):
            return self.builtin(_GROUP_QUERIES.get(query, owner.text), "xyz".index(name), syntax)
        found = self.place(owner)
        if syntax["operator"].text == "->" and owner.kind != "this":
            pointee = self._element(found if isinstance(found, Value) else self.read(found, owner), None, owner)
            # On the host, a pointer to an unknown struct stands for that struct.
            found = pointee if isinstance(pointee, Place) else found
        return self.field(found, name, syntax) if isinstance(found, Value) else self._member(found, name, syntax)

    def _member(self, owner: Place, name: str, syntax: Syntax) -> Place:
        type_ = self.types.field(owner.type.pointee, name, syntax)
        if owner.address is None:
            member = replace(owner, fields=(*owner.fields, name), type=type_)
            is_indexed = syntax.parent is not None and syntax.parent.kind == "subscript_expression"
            if member.is_integer_array_field and not is_indexed and not self.on_device:
                self.write(member.lent, self.number(1), syntax)
            return member
        address = self.new(Op.MEMBER, [owner.address], type_ if type_.array else pointer_to(type_), syntax, name)
        return Place(address=address, type=replace(type_, volatile=type_.volatile or owner.type.volatile))

    def _element(self, base: Value, index: Value | None, syntax: Syntax) -> Place | Value:
        type_, origins = base.type.target or UNKNOWN, roots(base)
        if len(origins) == 1 and origins[0].op is Op.ADDRESS:
            variable, pointee = origins[0].data, self.pointees.get(base.origin)
            if pointee and pointee.fields and type_ == pointee.type and (index is None or index.number == 0):
                return pointee
            if variable.type.array and not self.on_device and base.origin is origins[0]:
                known = index and index.number is not None and not type_.is_pointer
                return (
                    Place(variable, (str(index.number),), type=type_)
                    if index and known
                    else self.opaque(syntax, "", [])
                )
            if type_ == (variable.type.target if variable.type.array else variable.type) and not type_.array:
                _note_index(variable, base, index)
                return Place(variable, partial=bool(variable.type.array), type=type_)
        if not self.on_device:
            if index is None:
                return base
            return self._host_element(base.origin, index, type_, syntax)
        address = base if index is None else self.new(Op.OFFSET, [base, index], base.type, syntax, "+")
        return Place(address=address, type=type_)

    def _host_element(self, array: Value, index: Value, type_: Type, syntax: Syntax) -> Value:
        """`t->ne[1]` and `shape[0]` are sizes, and `t->nb[1]` is a stride."""
        if not isinstance(array.data, Symbol):
            return self.opaque(syntax, "", [array, index], type_)
        symbol, own = array.data, array.data.names[0]
        if symbol.query in LISTS:
            return self.query(array, own, index, syntax)
        key = f"{symbol.key}[{syntax['indices'].compact[1:-1] if index.number is None else index.number}]"
        return self.symbol(key, own, type_, syntax, query=(own, index.number), owner=symbol.owner or symbol)

    def _address(self, syntax: Syntax) -> Value:
        found = self._target(syntax["argument"])
        if isinstance(found, Value):
            return found
        if found.address:
            return self.new(Op.READ, [found.address], pointer_to(found.type), syntax)
        held = self.read(found, syntax["argument"])
        address = self.new(Op.ADDRESS, [held], pointer_to(found.type), syntax, self.variable_at(found))
        address.holder = found.variable
        self.pointees[address] = found
        return address

    def cast(self, type_: Type, value: Value, syntax: Syntax) -> Value:
        if type_.name == "dim3" and value.type.name != "dim3":
            return self.dim3([value], syntax)
        return self.new(Op.CAST, [value], value.type if type_.kind is Kind.AUTO else type_, syntax)

    def dim3(self, sizes: list[Value], syntax: Syntax) -> Value:
        padded = [*sizes, *(self.number(1) for _ in range(3 - len(sizes)))]
        return self.struct(types.DIM3, dict(zip("xyz", padded, strict=False)), syntax)

    def _size_of(self, syntax: Syntax) -> Value:
        spelled = syntax.get("type") or next(iter(syntax["value"].children), None)
        type_ = self.type_of(spelled)
        bits = type_.lanes * type_.target.bits if type_.lanes and type_.target else type_.bits
        if bits and not type_.array:
            return self.new(Op.NUMBER, (), SIZE, syntax, bits // 8)
        return self.symbol(syntax.compact, "sizeof", SIZE, syntax, constant=True, query=("sizeof", None))

    def operate(self, operator: str, left: Value, right: Value, syntax: Syntax) -> Value:
        op = _OPERATORS.get(operator, Op.COMPARE)
        if op in (Op.COMPARE, Op.LOGIC):
            return self.new(op, [left, right], BOOL, syntax, operator)
        if op is Op.ADD and right.type.is_pointer:
            left, right = right, left
        if op in (Op.ADD, Op.SUB) and left.type.is_pointer:
            if right.type.is_pointer:
                return self.opaque(syntax, "", [left, right], types.INT64)
            return self.new(Op.OFFSET, [left, right], replace(left.type, array=None), syntax, operator)
        type_ = common(left.type, left.type if op in (Op.SHL, Op.SHR) else right.type)
        return self.new(op, [left, right], type_, syntax, operator)

    def _binary(self, syntax: Syntax) -> Value:
        operator, left = _SPELLED.get(syntax["operator"].text, syntax["operator"].text), self.value(syntax["left"])
        before = dict(self.current) if operator in ("&&", "||") else None
        right = self.value(syntax["right"])
        if before and self.current != before:
            self.rejoin([(before, (Condition(left, operator == "||", syntax),))], 0, is_tested=True)
        return self.operate(operator, left, right, syntax)

    def _unary(self, syntax: Syntax) -> Value:
        operator, operand = (
            _SPELLED.get(syntax["operator"].text, syntax["operator"].text),
            self.value(syntax["argument"]),
        )
        if operator == "!":
            return self.new(Op.LOGIC, [operand], BOOL, syntax, operator)
        op = {"-": Op.NEG, "~": Op.BITS}.get(operator, Op.READ)
        return self.new(op, [operand], common(operand.type, operand.type), syntax, operator)

    def _assignment(self, syntax: Syntax) -> Value:
        operator, target = syntax["operator"].text, syntax.get("left") or syntax["argument"]
        right = syntax.get("right")
        place = self._target(target)
        if right and right.kind == "initializer_list" and place.type.kind is Kind.STRUCT:
            value = self.construct(place.type, right.children, right)
        else:
            value = self.value(right) if right else self.number(1)
        if isinstance(place, Value):
            return value
        if operator != "=":
            value = self.operate(operator[:-1], self.read(place, target), value, syntax)
        elif place.type.name == "dim3" or place.fields[-1:] in (("gridDim",), ("blockDim",)):
            value = value if value.type.name == "dim3" else self.as_dim3(value, right or syntax)
        return self.write(place, value, syntax)

    def as_dim3(self, value: Value, syntax: Syntax) -> Value:
        if value.type.name in ("dim3", "uint3"):
            return value
        return self.dim3(list(value.args) if value.op is Op.LIST else [value], syntax)

    def _conditional(self, syntax: Syntax) -> Value:
        test, arms = self.value(syntax["condition"]), list[Value]()
        spelled = [syntax.get("consequence") or syntax["condition"], syntax["alternative"]]
        writes = len(self.written)
        first = self.under(Condition(test, True, syntax), lambda: arms.append(self.value(spelled[0])))
        second = self.under(Condition(test, False, syntax), lambda: arms.append(self.value(spelled[1])))
        if len(self.written) > writes:
            self.join(test, first, second)
        numbers = all(arm.type.kind in (Kind.INTEGER, Kind.FLOAT) for arm in arms)
        type_ = common(*(arm.type for arm in arms)) if numbers else arms[arms[0].number is not None].type
        compared = [_plain(side.syntax) for side in test.args] if test.op is Op.COMPARE else []
        if compared and test.data[0] in "<>" and sorted(compared) == sorted(map(_plain, spelled)):
            smaller = (test.data[0] == "<") == (compared[0] == _plain(spelled[0]))
            return self.new(Op.MIN if smaller else Op.MAX, arms, type_, syntax)
        return self.new(Op.MERGE, arms, type_, syntax, test)


CONSTANT = "::"
"""The data of a READ of a named constant, which nothing is to be widened inside."""
_COMPUTED = {"number_literal", "initializer_list", "true", "false", "null"} | {
    f"{kind}_expression"
    for kind in (
        "binary",
        "unary",
        "assignment",
        "update",
        "conditional",
        "cast",
        "sizeof",
        "call",
        "pointer",
        "compound_literal",
        "lambda",
        "comma",
    )
}


def _note_index(array: Variable | None, *indices: Value | None) -> None:
    if array:
        array.deciders += (index for index in indices if index and index.op not in (Op.NUMBER, Op.ADDRESS))


def _plain(syntax: Syntax | None) -> str:
    return re.sub(r"[()]", "", syntax.compact) if syntax else ""
