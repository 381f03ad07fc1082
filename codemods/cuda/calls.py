"""Reading a call of one of the project's functions, by reading its body in place."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from codemods.cuda import intrinsics, types
from codemods.cuda.declarations import Declared, Function, parameters_of
from codemods.cuda.known_calls import KnownCalls
from codemods.cuda.sources import MAX_DECLARING
from codemods.cuda.state import Frame, Place
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import UNKNOWN, Kind, Type
from codemods.cuda.values import PASSING, Call, Callee, Effect, Op, Value, Variable, ancestors

_LIBRARY_DEPTH = 1
"""How far calls are followed inside headers that are found on the include path."""
_MAX_OVERLOADS = 4
_MAX_VISITS = 8
_LARGE = 8000
"""Past this many values each call is followed only once, since helpers of helpers multiply."""
_MAX_HOST_HELPER = 1500
"""Characters. A longer host function is followed only if it is handed a kernel or a struct to fill in."""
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
        found = self.place(syntax)
        return [(found, found if isinstance(found, Value) else self.read(found, syntax))]

    def call(self, syntax: Syntax) -> Value:
        function, spelled = syntax["function"], syntax["arguments"].children
        while function.kind == "parenthesized_expression" and function.children:
            function = function.children[-1]
        name = function.last_name.text if function.kind != "lambda_expression" else ""
        if (type_ := self._cast_type(function, name)) is not None:
            return self.construct(type_, spelled, syntax)
        method = function.kind == "field_expression"
        owner = self._argument(function["argument"])[0] if method else None
        arguments = [argument for child in spelled for argument in self._argument(child)]
        values = [value for _, value in arguments]
        if known := self.intrinsic(name, values, owner and owner[1], syntax):
            return known
        callee = self._method(owner[1], name, function) if owner else self.value(function)
        chevrons = syntax.first("kernel_call_syntax")
        record = Call(callee, values, syntax, self.frame.function, self.conditions, calls=self.calls)
        record.configuration = [self.value(child) for child in chevrons.children] if chevrons else ()
        self.trace.calls.append(record)
        result = None if chevrons else self._follow(record, arguments, owner, function)
        return result or self._unfollowed(record, name, owner and owner[1])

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
        return self.struct(type_, dict(zip(fields, values, strict=False)), syntax)

    def _method(self, owner: Value, name: str, function: Syntax) -> Value:
        holder = owner.type.target if owner.type.is_pointer and owner.type.target else owner.type
        lineage = [parent.name for parent in self.types.lineage(holder)]
        near = holder.struct.syntax if holder.struct else function
        found = [f for f in self.types.lookup(name, near) if isinstance(f, Function) and f.owner]
        guessed = found if self.on_device and len({f.owner for f in found}) <= 2 else []
        methods = [f for f in found if f.owner in lineage] if lineage else guessed
        return self.new(Op.FUNCTION, (), UNKNOWN, function, Callee(name, methods, self.template_values(function)))

    def _fitting(self, functions: Sequence[Function], values: Sequence[Value]) -> list[Function]:
        """The overloads that a call may mean."""

        def misfits(function: Function) -> int:
            wanted = (self.types.of(parameter, {}) for parameter in function.parameters)
            pairs = zip(wanted, (value.type for value in values), strict=False)
            return sum(a.kind != b.kind for a, b in pairs if Kind.UNKNOWN not in (a.kind, b.kind))

        fitting = [f for f in functions if f.body and not f.is_kernel and f.accepts(len(values))]
        here = set(self.frame.function.namespaces)
        fitting = [f for f in fitting if here.issuperset(f.namespaces)] or fitting
        fitting = [f for f in fitting if f.on_device] or fitting if self.on_device else fitting
        best = min(map(misfits, fitting), default=0) if len(fitting) > 1 else None
        return [function for function in fitting if best is None or misfits(function) == best]

    def _follow(self, call: Call, arguments: list[Argument], owner: Argument | None, function: Syntax) -> Value | None:
        origin = call.callee.origin
        if call.callee.type.struct and not owner:
            owner, origin = self._argument(function)[0], self._method(call.callee, "operator()", function)
        if origin.op is not Op.FUNCTION or call.syntax in self.calls:
            return None
        if limit := self._limit_on(call.syntax):
            self._leave_unread(call, origin.data, limit)
            return None
        callee: Callee = origin.data
        if callee.closure:
            return self._enter_lambda(origin, arguments, call.syntax)
        fitting = self._fitting(callee.functions, call.arguments)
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
        temporary = Variable("", value.type.target or value.type if value.type.is_pointer else value.type, None)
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
        fills = any(p.layer("reference") and not p.has("const") and "aram" in p.name for p in function.parameters)
        computes = result.kind in (Kind.INTEGER, Kind.STRUCT) or bool(function.template_parameters and "return" in text)
        return fills or (computes and len(text) < _MAX_HOST_HELPER and not re.search(r"\bwhile\b", text))

    def _enter(
        self, function: Function, given: Sequence[Value], arguments: list[Argument], this: Place | None, syntax: Syntax
    ) -> Value:
        if error := function.syntax.error:
            place = f"{error.file.path.name}:{error.file.line(error.site)}"
            self.trace.unfollowed.append(f"{function.name} does not parse, at {place}")
            return self._unreadable_call(function.name, [value for _, value in arguments], syntax)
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
        if returned:
            value = returned[-1][0]
            for earlier, path in reversed(returned[:-1]):
                test = path[-1].value if len(path) > len(conditions) and path[-1].holds else None
                value = self.new(Op.MERGE, [earlier, value], earlier.type, None, test)
            result = Variable("", type_, declared, self.frame.function if declared else None)
            value = self.assign(result, value, value.syntax)
            del self.current[result]
        self.branched = branched
        return value if returned else self.new(Op.LIST, (), UNKNOWN, syntax)

    def _enter_lambda(self, function: Value, arguments: list[Argument] | None, syntax: Syntax) -> Value:
        assert function.syntax is not None
        closure, declarator = function.data.closure, function.syntax.get("declarator")
        outer, self.calls = self.frame, (*self.calls, syntax)
        self.frame = replace(closure, names=closure.names.new_child(), returned=[])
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
            type_ = replace(self.types.of(parameter, self.frame.types), array=None)
            variable = Variable(parameter.name, type_, parameter, function, deduced and not type_.is_pointer)
            if parameter.layer("reference") and isinstance(place, Place) and not parameter.has("const"):
                if place.variable and type_.is_narrow and not deduced and not place.fields:
                    place.variable.aliases.append(variable)
                self.frame.names[parameter.name] = place
                continue
            value = self.as_dim3(value, value.syntax) if type_.name == "dim3" and value.syntax else value
            if type_.kind is Kind.UNKNOWN and value.type.kind is not Kind.INTEGER:
                variable.type = value.type
            self.assign(self.declare(variable), value, value.syntax)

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

    def _unfollowed(self, call: Call, name: str, owner: Value | None) -> Value:
        values = list(call.arguments)
        for value in values:
            if value.op is Op.FUNCTION and value.data.closure and call.syntax not in self.calls:
                self.under(None, lambda value=value: self._enter_lambda(value, None, call.syntax))  # type: ignore[misc]
        if effect := self.on_device and intrinsics.synchronising(name):
            order = intrinsics.call_order(f"_{name}", call.syntax["arguments"].children, None)
            self.emit(effect, call.syntax, owner or next(iter(values), None), order)
            return self.opaque(call.syntax, name, values)
        for value in values:
            if value.op is Op.ADDRESS and not value.data.type.array and not self.on_device and "Launch" not in name:
                variable = value.data
                self.current[variable] = self.opaque(call.syntax, variable.name, [], variable.type)
        declared = list(call.callee.data.functions) if call.callee.op is Op.FUNCTION else []
        if not declared and (self.trace.function.syntax.file.path, name) in self.sources.crowded:
            self._leave_unread(call, Callee(name, ()), f"over {MAX_DECLARING} headers declare that name")
        result = self._unreadable_call(name, [*filter(None, [owner]), *values], call.syntax)
        result.type = self.types.of(declared[0].declared, {}) if declared else result.type
        result.type = UNKNOWN if result.type.kind is Kind.AUTO else result.type
        if re.fullmatch(r"(?:const_|mutable_)?data_ptr", name):
            given = call.syntax["function"].template_arguments
            result.type = types.pointer_to(self.type_of(given.children[0]) if given else UNKNOWN)
        return result

    def _unreadable_call(self, name: str, values: list[Value], syntax: Syntax) -> Value:
        result = self.opaque(syntax, name, values)
        if len(values) == 1 and not self.on_device:
            result.data.owner = values[0].symbol
        if self.on_device and not intrinsics.WIDTH_BLIND.fullmatch(name):
            self.emit(Effect.UNKNOWN_CALL, syntax, result)
        return result


def _kernels_among(values: Sequence[Value]) -> list[Function]:
    callees = (value.origin.data for value in values if value.origin.op is Op.FUNCTION)
    return [function for callee in callees for function in callee.functions if function.is_kernel and function.body]


def _may_address(arguments: Sequence[Value]) -> bool:
    """Whether a function that is given these has a pointer, and an integer that grows with the grid."""
    has_pointer = any(value.type.is_pointer and value.origin.op is not Op.ADDRESS for value in arguments)
    integers = [value for value in arguments if value.type.kind is Kind.INTEGER]
    return has_pointer and any(v.op is Op.BUILTIN and v.data[0] == "blockIdx" for v in ancestors(integers))
