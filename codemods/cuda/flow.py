"""Reading a function's statements, in order, into a trace."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from codemods.cuda import intrinsics
from codemods.cuda.calls import Calls
from codemods.cuda.declarations import Declared, Function, Struct, declared
from codemods.cuda.sources import Sources
from codemods.cuda.state import Exit, Place
from codemods.cuda.syntax import Syntax, Unreadable
from codemods.cuda.types import UNKNOWN, Kind, Type, Types
from codemods.cuda.values import Condition, Effect, Loop, Op, Trace, Value, Variable
from codemods.limits import CUDA_VALUES

_MAX_CASES = 32
_ASSIGNED = re.compile(r"(\w+)\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)\s*(\w+)|\"=\w\"\s*\((\w+)")


class Flow(Calls):
    """Each statement answers whether it always leaves the block that it is in."""

    def __init__(self, sources: Sources, function: Function, extents: dict[str, list[Value]] | None) -> None:
        """`extents` is None for host code."""
        super().__init__(sources, function, extents is not None)
        self.extents = extents or {}
        self._changed: dict[Syntax, list[Place]] = {}
        """What each loop turned out to change, beyond the names that it assigns to."""
        self._cases: Counter[Syntax] = Counter()
        self._breaks: list[Exit] = []
        self._continues: list[Exit] = []
        """Those that have not landed yet."""

    def deduced_types(self, template_arguments: Sequence[Value], passed: Sequence[Type]) -> Types:
        """What a call with arguments of these types makes of the function's template parameters."""
        function, values = self.trace.function, [Value(Op.TYPE, type=type_) for type_ in passed]
        self.bind_template(function, template_arguments)
        self.bind(function.parameters, [(value, value) for value in values], function)
        return self.frame.types

    def read_function(self, template_arguments: Sequence[Value], arguments: Sequence[Value]) -> Trace:
        function = self.trace.function
        if error := function.syntax.error:
            raise Unreadable(error)
        assert function.body is not None
        self.trace.functions[function] = None
        owners = self.types.lookup(function.owner, function.syntax) if function.owner else []
        if struct := next((item for item in owners if isinstance(item, Struct)), None):
            this = Variable("this", Type(Kind.STRUCT, name=struct.name, struct=struct), None)
            self.current[this] = self.symbol(struct.name, "this", this.type, None)
            self.frame.this, self.frame.types = Place(this, type=this.type), dict(self.types.members(this.type))
        try:
            self.bind_template(function, template_arguments)
            self.trace.template_parameters = {v.name: value for v, value in self.current.items()}
            self.bind(function.parameters, [(value, value) for value in arguments], function)
            self.trace.parameters = [v for v in self.current if v.declared in function.parameters]
            self.statement(function.body)
        except RecursionError:
            raise Unreadable(function.syntax, "it is too deeply nested") from None
        return self.trace

    def statement(self, syntax: Syntax) -> bool:
        match syntax.kind:
            case "compound_statement":
                with self.scope():
                    return self._block(syntax, syntax.children)
            case "declaration":
                for item in declared(syntax):
                    self._declaration(item)
            case "alias_declaration":
                self.frame.types[syntax["name"].text] = self._named_type(syntax["type"])
            case "type_definition":
                self.frame.types |= {item.name: self.types.of(item, self.frame.types) for item in declared(syntax)}
            case "expression_statement":
                calls = [self.value(child).syntax for child in syntax.children]
                return any(
                    c and c.kind == "call_expression" and intrinsics.EXITS.search(c["function"].text) for c in calls
                )
            case "if_statement":
                with self.scope():
                    return self._if(syntax)
            case "for_statement" | "while_statement" | "do_statement" | "for_range_loop":
                with self.scope():
                    self._loop(syntax)
            case "switch_statement":
                self._switch(syntax)
            case "return_statement":
                value = next((self.value(child) for child in syntax.children), None)
                self.frame.returned += [(value, self.conditions)] if value else []
                self.frame.exits += [(dict(self.current), self.conditions)] if self.calls else []
                self.emit(Effect.RETURN, syntax, value)
                return True
            case "break_statement" | "continue_statement" | "throw_statement" | "goto_statement":
                for loop in self.loops[-1:]:
                    loop.exits += [c.value for c in self.conditions if loop.syntax.holds(c.statement)]
                if syntax.kind == "break_statement":
                    self.emit(Effect.BREAK, syntax)
                    self._breaks.append((dict(self.current), self.conditions))
                elif syntax.kind == "continue_statement":
                    self._continues.append((dict(self.current), self.conditions))
                return True
            case "labeled_statement" | "try_statement" | "else_clause" | "attributed_statement" | "init_statement":
                return self._block(syntax, syntax.children)
        return False

    def case(self, name: Syntax, block: list[Syntax]) -> Value:
        """A dispatch macro's block, read again. Nested ones multiply, so past a limit each case gets only one turn."""
        is_spent = self._cases[name] and self._cases.total() >= _MAX_CASES
        if is_spent or len(self.trace.values) > CUDA_VALUES // 2:
            self.trace.skips_cases = True
            return self.opaque(name, "", [])
        self._cases[name] += 1
        self.visits = Counter({call: count for call, count in self.visits.items() if call in self.calls})
        if block[0].kind.endswith("_expression"):
            return [self.value(piece) for piece in block][-1]
        with self.scope():
            self._block(block[0], block)
        return self.opaque(name, "", [])

    def _named_type(self, syntax: Syntax) -> Type:
        type_ = self.type_of(syntax)
        return replace(type_, name=syntax.compact) if "atomic_ref" in syntax.text else type_

    def _block(self, block: Syntax, statements: list[Syntax]) -> bool:
        outer, branched, leaves = block.branches, self.branched, False
        for statement in statements:
            conditional = len(statement.branches) > len(outer)
            self.branched = branched or conditional
            leaves |= self.statement(statement) and not conditional
        self.branched = branched
        return leaves

    def _declaration(self, item: Declared) -> None:
        spelled = item.declaration["type"]
        type_ = self._named_type(spelled) if "atomic_ref" in spelled.text else self.types.of(item, self.frame.types)
        if "auto" in spelled.text.split() and type_.is_pointer:
            type_ = Type(Kind.AUTO)
        source = item.initializer
        if item.layers and item.layers[-1].kind == "structured_binding_declarator":
            held = [self.value(source)] if source else []
            for name in item.layers[-1].children:
                self.assign(self.declare(Variable(name.text, UNKNOWN, None)), self.opaque(name, name.text, held), name)
            return
        if source and item.layer("reference") and not item.has("const"):
            place = self.place(source)
            if isinstance(place, Place):
                self.tie(Variable(item.name, type_, item), place)
                self.frame.names[item.name] = place
                return
        variable = Variable(item.name, type_, item, shared=item.has("__shared__"))
        value = self._initial(item, type_)
        twin = self.frame.names.maps[0].get(item.name)
        if isinstance(twin, Variable):
            # Another arm of an `#if` has declared it too.
            variable.aliases, twin.aliases = [twin, *twin.aliases], [variable, *twin.aliases]
            self.current |= {variable: self.current[twin]} if twin in self.current else {}
        self.declare(variable)
        if value and type_.array and value.op is Op.LIST and not (type_.target and type_.target.is_pointer):
            for element in value.args if self.on_device else ():
                self.assign(variable, element, element.syntax, partial=True)
            if not self.on_device and source:
                self.current[variable] = self.struct(type_, {str(i): part for i, part in enumerate(value.args)}, source)
        elif value:
            self.assign(variable, value, source or item.declarator)
        if isinstance(twin, Variable) and twin.type.is_narrow and not variable.type.is_narrow:
            self.declare(twin)

    def _initial(self, item: Declared, type_: Type) -> Value | None:
        source, call_like = item.initializer, item.layer("function")
        if call_like and not source and len(item.layers) == 2:
            # `Tile tile(rows, cols)` parses as a prototype, and `a * b` in it as a parameter, which is not read.
            return self.construct(
                type_,
                [p if p.get("declarator") else p.get("type") or p for p in call_like["parameters"].children],
                call_like["parameters"],
            )
        if source is None:
            constructed = type_.name == "dim3" or (type_.struct and not item.has("__shared__"))
            return self.construct(type_, [], item.declaration) if constructed else None
        if source.kind in ("argument_list", "initializer_list") and not type_.array:
            return self.construct(type_, source.children, source)
        value = self.value(source)
        return self.as_dim3(value, source) if type_.name == "dim3" else value

    def _test(self, syntax: Syntax) -> Value:
        for child in syntax.children:
            if child.kind in ("init_statement", "declaration"):
                self.statement(child)
        tested = syntax.get("value") or syntax
        return self.value(tested["declarator"] if tested.kind == "declaration" else tested)

    def _if(self, syntax: Syntax) -> bool:
        test, leaves = self._test(syntax["condition"]), dict[bool, bool]()

        def arm(holds: bool) -> None:
            body = syntax.get("consequence" if holds else "alternative")
            leaves[holds] = body is not None and self.statement(body)

        first, second = (self.under(Condition(test, holds, syntax), partial(arm, holds)) for holds in (True, False))
        if leaves[True] == leaves[False] or self.branched:
            self.join(test, first, second)
        else:
            self.current = second if leaves[True] else first
            self.conditions += (Condition(test, leaves[False], syntax, encloses=False),)
        return leaves[True] and leaves[False]

    def _switch(self, syntax: Syntax) -> None:
        chosen, results = self._test(syntax["condition"]), []
        depth, falling = len(self.conditions), list[Exit]()

        def run(case: Syntax, statements: list[Syntax]) -> None:
            self.rejoin(_taken(falling, 0), depth)
            breaks = len(self._breaks)
            if not self._block(case, statements):
                falling.append((self.current.copy(), self.conditions))
            self.rejoin(_taken(self._breaks, breaks), depth)

        with self.scope():
            for case in syntax["body"].children:
                label = case.get("value")
                test = self.operate("==", chosen, self.value(label), case) if label else chosen
                statements = case.children[bool(label) :] if case.kind == "case_statement" else [case]
                results.append((test, self.under(Condition(test, True, syntax), partial(run, case, statements))))
        for test, result in reversed(results):
            self.join(test, result, self.current)

    def _loop(self, syntax: Syntax) -> None:
        if start := syntax.get("initializer"):
            self.statement(start) if start.kind == "declaration" else self.value(start)
        if syntax.kind == "for_range_loop":
            item = Declared(syntax, syntax.get("declarator"))
            variable = self.declare(Variable(item.name, self.types.of(item, self.frame.types), None))
            self.assign(variable, self.opaque(syntax["right"], item.name, [self.value(syntax["right"])]), None)
        names = dict.fromkeys("".join(match) for match in _ASSIGNED.findall(syntax.text))
        named = (Place(v) if isinstance(v, Variable) else v for v in map(self.frame.names.get, names))
        assigned = [place for place in named if place and not place.partial]
        lists: list[list[Any]] = [self.trace.values, self.trace.events, self.trace.calls]
        lists += [self.frame.returned, self.frame.exits]
        lengths, before, visits = list(map(len, lists)), dict(self.current), self.visits.copy()
        while missed := self._trips(syntax, [*assigned, *self._changed.get(syntax, ())]):
            # A helper, a pointer or a field hid these from the text, so the loop is read again with them carried.
            self._changed[syntax] = [*self._changed.get(syntax, ()), *missed]
            self.current, self.visits = dict(before), visits.copy()
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def _trips(self, syntax: Syntax, places: list[Place]) -> list[Place]:
        """Reads a loop that changes `places`, and returns the other integers that it changes."""
        loop, start = Loop(syntax), len(self.written)
        distinct = {(place.variable, place.fields): place for place in places}
        carried: dict[Place, Value] = {}
        for place in distinct.values():
            if place.variable and (first := self.held(place)):
                carried[place] = self.new(Op.CARRY, [first], first.type, None, loop)
                self.current[place.variable] = self.holding(place, carried[place], syntax)
        at_top = {place.variable: self.current[place.variable] for place in carried if place.variable}
        self.loops += (loop,)
        depth, breaks, continues = len(self.conditions), len(self._breaks), len(self._continues)

        def trip() -> None:
            test = syntax.get("condition")
            if test and syntax.kind != "do_statement":
                loop.condition = self._test(test)
                self.assume(Condition(loop.condition, True, syntax))
            conditions = self.conditions
            self.statement(syntax["body"])
            self.conditions = conditions
            self.rejoin(_taken(self._continues, continues), depth)
            if update := syntax.get("update"):
                self.value(update)
            if test and syntax.kind == "do_statement":
                loop.condition = self._test(test)
                for variable in {place.variable for place in self.written[start:] if place.variable}:
                    variable.deciders.append(loop.condition)
            for place, carry in carried.items():
                carry.args += (self.held(place) or carry,)

        after = self.under(None, trip)
        self.loops = self.loops[:-1]
        others = (place for place in self.written[start:] if (place.variable, place.fields) not in distinct)
        missed = [p for p in others if p.type.kind is Kind.INTEGER and not p.partial and self.held(p)]
        self.join(None, self.current, after | at_top)
        self.rejoin(_taken(self._breaks, breaks), depth)
        return missed


def _taken(exits: list[Exit], start: int) -> list[Exit]:
    """Those from `start` on, which leave the list."""
    taken, exits[start:] = exits[start:], []
    return taken
