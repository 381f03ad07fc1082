"""Reading a call of one of the project's functions, by reading its body in place."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from codemods.cuda import intrinsics, types
from codemods.cuda.declarations import Declared, Function, parameters_of
from codemods.cuda.known_calls import KnownCalls
from codemods.cuda.sources import MAX_DECLARING
from codemods.cuda.state import Frame, Place
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import UNKNOWN, Kind, Type
from codemods.cuda.values import PASSING, Call, Callee, Effect, Op, Value, Variable, ancestors, reached_through

_LIBRARY_DEPTH = 1
"""How far calls are followed inside headers that are found on the include path."""
_MAX_OVERLOADS = 4
_MAX_VISITS = 8
_LARGE = 8000
"""Past this many values each call is followed only once, since helpers of helpers multiply."""
_MAX_HOST_HELPER = 1500
"""Characters. A longer host function is followed only if it is handed a kernel or something to fill in."""
_INDEXING = re.compile(r"\[|Idx|Dim|&|sync|shfl|\bint\b|int\d+_t")
_ACTS_ALONE = re.compile(r"\bblockIdx\b|\batomic[A-Z]")
_LAUNCHES = re.compile(r"<<<|Launch(?!Config|Attribute)")
Argument = tuple[Place | Value, Value]
"""What a reference would bind to, and the value."""


class Calls(KnownCalls):
    @abstractmethod
    def statement(self, syntax: Syntax) -> bool: ...

    def _argument(self, syntax: Syntax) -> list[Argument]:
        if syntax.kind == "parameter_pack_expansion":
            name = re.findall(r"\w+", syntax.text)[-1]
            pack = self.frame.names.get(name)
            held = self.current.get(pack) if isinstance(pack, Variable) else None
            if held and held.origin.op is Op.LIST:
                return [(value, value) for value in held.origin.args]
        return [self.operand(syntax)]

    def call(self, syntax: Syntax) -> Value:
        function, spelled = syntax["function"], syntax["arguments"].children
        while function.kind == "parenthesized_expression" and function.children:
            function = function.children[-1]
        name = function.last_name.text if function.kind != "lambda_expression" else ""
        if (type_ := self._cast_type(function, name)) is not None:
            return self.construct(type_, spelled, syntax)
        owner = self.operand(function["argument"]) if function.kind == "field_expression" else None
        if owner and self.types.has_field(owner[1].type.pointee, name):
            owner = None
        arguments = [argument for child in spelled for argument in self._argument(child)]
        values = [value for _, value in arguments]
        if known := self.intrinsic(name, values, owner and owner[1], syntax):
            return known
        places = [place for place, _ in arguments if isinstance(place, Place)]
        if name == "swap" and not owner and len(places) == len(values) == 2:
            self.tie(self.variable_at(places[0]), places[1])
            self.write(places[0], values[1], syntax)
            return self.write(places[1], values[0], syntax)
        if owner:
            callee = self._method(owner[1], name, function)
        elif (called := self.operand(function))[1].type.struct:
            owner, callee = called, self._method(called[1], "operator()", function)
        else:
            callee = called[1]
        chevrons = syntax.first("kernel_call_syntax")
        record = Call(callee, values, syntax, self.frame.function, self.conditions, calls=self.calls)
        record.configuration = [self.value(child) for child in chevrons.children] if chevrons else ()
        self.trace.calls.append(record)
        result = None if chevrons else self._follow(record, arguments, owner)
        return result or self._unfollowed(record, name, arguments, owner)

    def subscript(self, owner: Argument, index: Value, syntax: Syntax) -> Place | Value | None:
        if owner[1].type.accessor:
            return self.accessed(owner[1], index, syntax)
        if not owner[1].type.struct:
            return None
        callee = self._method(owner[1], "operator[]", syntax)
        record = Call(callee, [index], syntax, self.frame.function, self.conditions, calls=self.calls)
        result = self._follow(record, [(index, index)], owner)
        self.trace.calls += [record] if result else []
        return result

    def _cast_type(self, function: Syntax, name: str) -> Type | None:
        if name in intrinsics.CASTS and (given := function.template_arguments):
            return self.type_of(given.children[0]) if given.children else None
        if function.kind in ("field_expression", "lambda_expression") or name in self.frame.names:
            return None
        type_ = self.type_of(function)
        is_type = type_.kind is not Kind.UNKNOWN or name in self.frame.types or name == "atomic_ref"
        return replace(type_, name=function.compact) if name == "atomic_ref" else type_ if is_type else None

    def construct(self, type_: Type, arguments: list[Syntax], syntax: Syntax) -> Value:
        given = [argument for child in arguments for argument in self._argument(child)]
        return self._made(type_, given, arguments, syntax)

    def converted(self, value: Value, type_: Type) -> Value:
        """Bare braces, as the struct that they initialise."""
        braces = value.syntax
        if value.op is not Op.LIST or not type_.struct or braces is None or braces.kind != "initializer_list":
            return value
        return self._made(type_, [(part, part) for part in value.args], braces.children, braces)

    def _made(self, type_: Type, given: list[Argument], arguments: list[Syntax], syntax: Syntax) -> Value:
        values = [value for _, value in given]
        if "atomic_ref" in type_.name and given and isinstance(place := given[0][0], Place) and place.address:
            return self.new(Op.CAST, [place.address], type_, syntax)
        if type_.name == "dim3" and not (len(values) == 1 and values[0].type.name == "dim3"):
            return self.dim3(values, syntax)
        if type_.name == "cudaLaunchConfig_t" and len(values) > 1:
            labels = [(child.get("designator") or child).text.lstrip(". ") for child in arguments]
            order = labels if arguments[0].kind == "initializer_pair" else ["gridDim", "blockDim", "dynamicSmemBytes"]
            return self.struct(type_, dict(zip(order, values, strict=False)), syntax)
        if len(values) == 1 and (type_.struct is None or values[0].type.struct is type_.struct):
            return self.cast(type_, values[0], syntax)
        if type_.struct is None:
            return self.new(Op.LIST, values, type_, syntax)
        made = Variable("", type_, None)
        self.current[made] = self.struct(type_, {}, syntax)
        found = self.types.lookup(type_.struct.name, type_.struct.syntax)
        constructors = [f for f in found if isinstance(f, Function) and f.owner == type_.struct.name and f.body]
        if fitting := self._fitting(constructors, values)[:1]:
            self.trace.calls.append(
                Call(self.current[made], values, syntax, self.frame.function, self.conditions, fitting)
            )
            self._enter(fitting[0], (), given, Place(made, type=type_), syntax)
            return self.current[made]
        labels = [(child.get("designator") or child).text.lstrip(". ") for child in arguments]
        fields = labels if any(child.kind == "initializer_pair" for child in arguments) else type_.struct.fields
        held = {}
        for name, value, spelled in zip(fields, values, arguments, strict=False):
            own = self.types.field(type_, name, syntax)
            held[name] = self.into_field(own, self.converted(value, own), spelled)
        return self.struct(type_, held, syntax)

    def _method(self, owner: Value, name: str, function: Syntax) -> Value:
        holders = [holder.struct for holder in self.types.lineage(owner.type.pointee) if holder.struct]
        lineage = [holder.name for holder in holders]
        named = (item for near in [h.syntax for h in holders] or [function] for item in self.types.lookup(name, near))
        found = [f for f in dict.fromkeys(named) if isinstance(f, Function) and f.owner]
        guessed = found if self.on_device and len({f.owner for f in found}) <= 2 else []
        methods = [f for f in found if f.owner in lineage] if lineage else guessed
        return self.new(Op.FUNCTION, (), UNKNOWN, function, Callee(name, methods, self.template_values(function)))

    def _fitting(self, functions: Sequence[Function], values: Sequence[Value], more: bool = False) -> list[Function]:
        """The overloads that a call may mean. `more` arguments may follow, from a pack that no caller has filled."""

        def misfits(function: Function) -> int:
            wanted = (self.types.of(parameter, {}) for parameter in function.parameters)
            pairs = zip(wanted, (value.type for value in values), strict=False)
            return sum(a.kind != b.kind for a, b in pairs if Kind.UNKNOWN not in (a.kind, b.kind))

        defined = [f for f in functions if f.body and not f.is_kernel]
        fitting = [f for f in defined if f.accepts(len(values))]
        fitting = fitting or [f for f in defined if more and len(f.parameters) > len(values)]
        here = set(self.frame.function.namespaces)
        fitting = [f for f in fitting if here.issuperset(f.namespaces)] or fitting
        fitting = [f for f in fitting if f.on_device] or fitting if self.on_device else fitting
        best = min(map(misfits, fitting), default=0) if len(fitting) > 1 else None
        return [function for function in fitting if best is None or misfits(function) == best]

    def _follow(self, call: Call, arguments: list[Argument], owner: Argument | None) -> Value | None:
        origin = call.callee.origin
        if origin.op is not Op.FUNCTION or call.syntax in self.calls:
            return None
        if limit := self._limit_on(call.syntax):
            self._leave_unread(call, origin.data, limit)
            return None
        callee: Callee = origin.data
        if callee.closure:
            return self._enter_lambda(origin, arguments, call.syntax)
        ends_in_pack = self.on_device and call.syntax.compact.endswith("...)")
        fitting = self._fitting(callee.functions, call.arguments, ends_in_pack)
        if not self.on_device:
            handed = [*call.arguments, *callee.template_arguments]
            fitting = [f for f in fitting if self._matters_on_host(f, handed)][:1]
        if len(fitting) > _MAX_OVERLOADS:
            self._leave_unread(call, callee, f"it fits over {_MAX_OVERLOADS} overloads")
            return None
        if not fitting:
            return None
        on_floats = call.arguments and all(value.type.kind is Kind.FLOAT for value in call.arguments) and not owner
        if on_floats and not any(_INDEXING.search(f.syntax.text) for f in fitting):
            return self.opaque(call.syntax, callee.name, list(call.arguments), call.arguments[0].type)
        if len(fitting[0].syntax.text) > _MAX_HOST_HELPER and "constexpr" in fitting[0].header:
            return self.symbol(call.syntax.compact, callee.name, types.INT, call.syntax, constant=True)
        call.followed = fitting
        this = self._this(owner) if owner else self.frame.this
        results = [self._enter(f, callee.template_arguments, arguments, this, call.syntax) for f in fitting]
        return self.new(Op.READ if len(results) == 1 else Op.MERGE, results, results[0].type, call.syntax)

    def _limit_on(self, call: Syntax) -> str | None:
        folders = self.sources.closure(self.trace.function.syntax.file.path)
        if sum(folders.get(site.file.path) is not None for site in (*self.calls, call)) > _LIBRARY_DEPTH:
            return f"calls are followed {_LIBRARY_DEPTH} deep inside headers on the include path"
        self.visits[call] += 1
        if self.visits[call] > 1 and len(self.trace.values) >= _LARGE:
            return f"past {_LARGE:,} operations each call is followed only once"
        if self.visits[call] > _MAX_VISITS:
            return f"each call is followed at most {_MAX_VISITS} times"
        return None

    def _leave_unread(self, call: Call, callee: Callee, limit: str) -> None:
        """Most calls that go unread only make a value unknown. Those that may hide an access or a launch are noted."""
        gap = f"a call of {callee.name or 'a lambda'} is not read, since {limit}"
        unread = [f.syntax.text for f in callee.functions if f.body and f not in self.trace.functions]
        if self.on_device and (any(map(_ACTS_ALONE.search, unread)) or _may_address(call.arguments)):
            self.trace.unfollowed.append(gap)
        if any(map(_LAUNCHES.search, unread)):
            for kernel in _kernels_among([*call.arguments, *callee.template_arguments]):
                reason = f"{kernel.name} is read in part: {gap}"
                self.sources.skip(kernel.syntax.file, kernel.syntax.site, reason, kernel.name)

    def _this(self, owner: Argument) -> Place:
        place, value = owner
        if isinstance(place, Place) and not value.type.is_pointer:
            return replace(place, type=value.type)
        temporary = Variable("", value.type.pointee, None)
        self.current[temporary] = value
        return Place(temporary, type=temporary.type)

    def _matters_on_host(self, function: Function, handed: Sequence[Value]) -> bool:
        assert function.body is not None
        if function.syntax.error:
            return False
        options = ancestors(handed, lambda value: value.args if value.op in PASSING or value.op is Op.MERGE else ())
        callees = (value.data for value in options if value.op is Op.FUNCTION)
        if any(callee.closure or any(f.is_kernel for f in callee.functions) for callee in callees):
            return True
        text = function.body.text
        if _LAUNCHES.search(text):
            return False
        if re.search(r"LaunchConfig|return\s*\*\s*this", text):
            return True  # It builds a launch's configuration, or is a link in a chain of calls that does.
        result = self.types.spelled(function.syntax.get("type"), {})
        is_short = len(text) < _MAX_HOST_HELPER
        fills = any(_fills(text, *passed) for passed in zip(function.parameters, handed, strict=False))
        sets_members = function.owner is not None and is_short and "=" in text
        computes = result.kind in (Kind.INTEGER, Kind.STRUCT) or bool(function.template_parameters and "return" in text)
        return fills or sets_members or (computes and is_short and not re.search(r"\bwhile\b", text))

    def _enter(
        self, function: Function, given: Sequence[Value], arguments: list[Argument], this: Place | None, syntax: Syntax
    ) -> Value:
        if error := function.syntax.error:
            place = f"{error.file.path.name}:{error.file.line(error.site)}"
            self.trace.unfollowed.append(f"{function.name} does not parse, at {place}")
            return self._unreadable_call(function.name, arguments, syntax)
        self.trace.functions[function] = None
        frame = Frame(function, this=this if function.owner else None)
        frame.types = dict(self.types.members(this.type)) if frame.this and this else {}
        outer, self.frame, self.calls = self.frame, frame, (*self.calls, syntax)
        try:
            with self.scope():
                self.bind_template(function, given)
                self.bind(function.parameters, arguments, function)
                self._initialise_members(function)
                assert function.body is not None
                return self._run(function.body, self._result_type(function), function.declared, syntax)
        finally:
            self.frame, self.calls = outer, self.calls[:-1]

    def _result_type(self, function: Function) -> Type:
        spelled = function.syntax.get("type")
        if spelled and self._is_deduced(spelled, function):
            return types.AUTO
        return self.types.of(function.declared, self.frame.types)

    def _run(self, body: Syntax, type_: Type, declared: Declared | None, syntax: Syntax) -> Value:
        conditions, branched = self.conditions, self.branched
        self.statement(body)
        returned, self.conditions, self.branched = self.frame.returned, conditions, False
        early = [(left, path) for left, path in self.frame.exits if len(path) > len(conditions)]
        self.rejoin(early, len(conditions), is_tested=True)
        if returned:
            value = self.converted(returned[-1][0], type_)
            for earlier, path in reversed(returned[:-1]):
                test = path[-1].value if len(path) > len(conditions) and path[-1].holds else None
                value = self.new(Op.MERGE, [self.converted(earlier, type_), value], earlier.type, None, test)
            result = Variable("", type_, declared, self.frame.function if declared else None)
            value = self.assign(result, value, value.syntax)
            del self.current[result]
        self.branched = branched
        return value if returned else self.new(Op.LIST, (), UNKNOWN, syntax)

    def _enter_lambda(self, function: Value, arguments: list[Argument] | None, syntax: Syntax) -> Value:
        assert function.syntax is not None
        closure, declarator = function.data.closure, function.syntax.get("declarator")
        outer, self.calls = self.frame, (*self.calls, syntax)
        self.frame = replace(closure, names=closure.names.new_child(), returned=[], exits=[])
        try:
            self.bind(parameters_of(declarator and declarator.get("parameters")), arguments or [], None)
            return self._run(function.syntax["body"], types.AUTO, None, syntax)
        finally:
            self.frame, self.calls = outer, self.calls[:-1]

    def bind_template(self, function: Function, given: Sequence[Value]) -> None:
        for index, parameter in enumerate(function.template_parameters):
            value = given[index] if index < len(given) else None
            if parameter.is_type:
                default = self.type_of(parameter.syntax.get("default_type"))
                self.frame.types[parameter.name] = value.type if value and value.op is Op.TYPE else default
                continue
            type_ = self.types.of(Declared(parameter.syntax, parameter.syntax.get("declarator")), self.frame.types)
            key = f"{function.name}:{parameter.name}"
            variable = self.frame.names[parameter.name] = Variable(parameter.name, type_, None)
            value = None if value and value.op is Op.TYPE and value.syntax is None else value
            self.assign(variable, value or self.symbol(key, parameter.name, type_, None, constant=True), None)

    def _is_deduced(self, spelled: Syntax, function: Function | None) -> bool:
        own = function and any(p.is_type and p.name == spelled.text for p in function.template_parameters)
        return bool(own) and (self.frame.types[spelled.text].kind is Kind.UNKNOWN or spelled.text in self.frame.deduced)

    def bind(self, parameters: Sequence[Declared], arguments: Sequence[Argument], function: Function | None) -> None:
        for index, parameter in enumerate(parameters):
            if parameter.layer("variadic"):
                rest = self.new(Op.LIST, [value for _, value in arguments[index:]], UNKNOWN, None)
                self.current[self.declare(Variable(parameter.name, UNKNOWN, parameter))] = rest
                return
            place, value = arguments[index] if index < len(arguments) else (None, self._unpassed(parameter))
            spelled = parameter.declaration.get("type")
            deduced = spelled is not None and self._is_deduced(spelled, function)
            if spelled and deduced:
                self.frame.deduced.add(spelled.text)
                held = value.type.target if parameter.layer("pointer") or parameter.layer("array") else value.type
                self.frame.types[spelled.text] = held or UNKNOWN
            elif spelled and spelled.template_arguments:
                self._deduce_within(spelled.template_arguments.children, value.type.pointee, function)
            type_ = replace(self.types.of(parameter, self.frame.types), array=None)
            variable = Variable(parameter.name, type_, parameter, function, deduced and not type_.is_pointer)
            if parameter.layer("reference") and isinstance(place, Place) and not parameter.has("const"):
                if not deduced and not type_.is_pointer:
                    self.tie(variable, place)
                self.frame.names[parameter.name] = place
                continue
            if type_.is_pointer and not deduced and self.calls:
                self.tie(variable, self.pointees.get(value.origin))
            value = self.converted(value, type_)
            value = self.as_dim3(value, value.syntax) if type_.name == "dim3" and value.syntax else value
            if type_.kind is Kind.UNKNOWN and value.type.kind is not Kind.INTEGER:
                variable.type = value.type
            self.assign(self.declare(variable), value, value.syntax)

    def _deduce_within(self, spelled: list[Syntax], passed: Type, function: Function | None) -> None:
        """The `I` of a parameter `Request<I>`."""
        given = dict(enumerate(passed.arguments.values()))
        if passed.accessor:
            given = {0: passed.target or UNKNOWN, 3: passed.accessor.index}
        for index, argument in enumerate(spelled):
            if index in given and self._is_deduced(argument, function):
                self.frame.types[argument.text] = given[index]

    def declare(self, variable: Variable) -> Variable:
        self.frame.names[variable.name] = variable
        return variable

    def _unpassed(self, parameter: Declared) -> Value:
        if parameter.initializer:
            return self.value(parameter.initializer)
        key = f"{self.frame.function.name}:{parameter.name}"
        return self.symbol(key, parameter.name, self.types.of(parameter, self.frame.types), None)

    def _initialise_members(self, function: Function) -> None:
        listing, this = function.syntax.first("field_initializer_list"), self.frame.this
        for initializer in listing.children if listing and this else ():
            name, given = initializer.children[0], initializer.children[-1].children
            if this and name.kind == "field_identifier" and len(given) == 1:
                self.write(self._member(this, name.text, name), self.value(given[0]), initializer)

    def _unfollowed(self, call: Call, name: str, arguments: list[Argument], owner: Argument | None) -> Value:
        values = list(call.arguments)
        if name == "AT_DISPATCH_INDEX_TYPES":
            self.frame.types["index_t"] = types.INT  # The narrower of its two cases.
        for value in values:
            if value.op is Op.FUNCTION and value.data.closure and call.syntax not in self.calls:
                self.under(None, lambda value=value: self._enter_lambda(value, None, call.syntax))  # type: ignore[misc]
        if effect := self.on_device and intrinsics.synchronising(name):
            order = intrinsics.call_order(name, call.syntax, values)
            self.emit(effect, call.syntax, owner[1] if owner else next(iter(values), None), order)
            return self.opaque(call.syntax, name, values)
        declared = list(call.callee.data.functions) if call.callee.op is Op.FUNCTION else []
        if not self.on_device and not call.configuration and "Launch" not in name:
            self._forget_outputs(call.syntax, arguments, declared)
        if not declared and (self.trace.function.syntax.file.path, name) in self.sources.crowded:
            self._leave_unread(call, Callee(name, ()), f"over {MAX_DECLARING} headers declare that name")
        result = self._unreadable_call(name, [*filter(None, [owner]), *arguments], call.syntax)
        result.type = self.types.of(declared[0].declared, {}) if declared else result.type
        result.type = UNKNOWN if result.type.kind is Kind.AUTO else result.type
        if re.fullmatch(r"(?:const_|mutable_)?data_ptr", name):
            given = call.syntax["function"].template_arguments
            result.type = types.pointer_to(self.type_of(given.children[0]) if given else UNKNOWN)
        return result

    def _forget_outputs(self, syntax: Syntax, arguments: list[Argument], declared: list[Function]) -> None:
        """A function that is not read may write to what it is given by pointer, and to an integer by reference."""
        for index, (place, value) in enumerate(arguments):
            taking = (parameter for function in declared for parameter in function.parameters[index : index + 1])
            by_reference = value.type.kind is Kind.INTEGER and any(p.may_change_argument for p in taking)
            output = place if by_reference else self.pointees.get(value)
            if isinstance(output, Place) and output.variable and not output.type.array:
                variable = self.variable_at(output)
                unknown = self.opaque(syntax, variable.name, [], output.type)
                unknown.data.key += f":{variable.name}"
                self.current[output.variable] = self.holding(output, unknown, syntax)
                self.written.append(output)
                if by_reference:
                    self.tie(variable, None)

    def _unreadable_call(self, name: str, arguments: list[Argument], syntax: Syntax) -> Value:
        values = [value for _, value in arguments]
        result = self.opaque(syntax, name, values)
        if self.on_device:
            result.data.per_thread = not intrinsics.PURE.fullmatch(name)
            self.disturb(_lent(arguments, by_reference=not intrinsics.BY_VALUE.fullmatch(name)), result)
        if len(values) == 1 and not self.on_device:
            result.data.owner = values[0].symbol
        if self.on_device and not intrinsics.WIDTH_BLIND.fullmatch(name):
            self.emit(Effect.UNKNOWN_CALL, syntax, result)
        return result


def _lent(arguments: list[Argument], by_reference: bool) -> Iterator[Variable]:
    """The variables that a function with these arguments can set."""
    for place, value in arguments:
        yield from reached_through(value)
        if by_reference and isinstance(place, Place):
            if place.address:
                yield from reached_through(place.address)
            elif place.variable and not place.variable.is_const:
                yield place.variable


def _fills(body: str, parameter: Declared, argument: Value) -> bool:
    """Whether a host function may set a size through this parameter."""
    is_lent = parameter.layer("reference") or argument.origin.op is Op.ADDRESS
    filled = argument.type.pointee if parameter.layer("pointer") else argument.type
    if not (is_lent and parameter.may_change_argument):
        return False
    if filled.kind is Kind.INTEGER or filled.lanes:
        return True
    return bool(re.search(rf"\b{parameter.name}(?:(?:\.|->)\w+)+\s*[-+*/]?=(?!=)", body))


def _kernels_among(values: Sequence[Value]) -> list[Function]:
    callees = (value.origin.data for value in values if value.origin.op is Op.FUNCTION)
    return [function for callee in callees for function in callee.functions if function.is_kernel and function.body]


def _may_address(arguments: Sequence[Value]) -> bool:
    """Whether a function that is given these has a pointer, and an integer that grows with the grid."""
    has_pointer = any(value.type.is_pointer and value.origin.op is not Op.ADDRESS for value in arguments)
    integers = [value for value in arguments if value.type.kind is Kind.INTEGER]
    return has_pointer and any(v.op is Op.BUILTIN and v.data[0] == "blockIdx" for v in ancestors(integers))
