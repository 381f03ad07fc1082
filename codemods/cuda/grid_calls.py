"""Showing that nothing which a kernel calls reads the grid behind the loop's back. What is not known may do so."""

import re
from collections.abc import Iterator
from functools import cached_property

from codemods.cuda import intrinsics, types
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.declarations import Declared, Function, Struct, declared, is_alias
from codemods.cuda.syntax import Syntax
from codemods.patches import NoFix

PLAIN_READ = re.compile(r"\b(blockIdx|gridDim)\s*\.\s*([xyz])\b|\bhip(BlockIdx|GridDim)_([xyz])\b")
_ANY_READ = re.compile(r"\b(?:blockIdx|gridDim)\b|hip(?:BlockIdx|GridDim)_|group_index")
_ANY_READ_BUT_X = re.compile(r"\b(?:blockIdx|gridDim)\b(?!\s*\.\s*x)|hip(?:BlockIdx|GridDim)_[yz]|group_index")
_UPSET = re.compile(r"%n?(?:ctaid|cluster)|this_grid|this_cluster|__cluster_dims__|mbarrier|setmaxnreg|tcgen05")
_SIGNAL = re.compile(r"cudaTriggerProgrammaticLaunchCompletion|griddepcontrol\.launch_dependents")
# AMD keeps the block's index in scalar registers.
_IN_ASSEMBLY = re.compile(r"%?n?(?:ctaid|cluster)|\bcall\b|s_getreg|s_swappc|\bttmp|(?<![.%\w])s\[?\d")
_CALLED = re.compile(r"\b(?!(?:if|for|while|switch|return|sizeof|constexpr)\b)[A-Za-z_]\w*(?=\s*(?:<[^;()]*>\s*)?\()")
_DEVICE_LAMBDA = re.compile(r"\]\s*(?:__host__\s+)?__device__")
_AGGREGATES = ("struct_specifier", "union_specifier")
_DECLARATIONS = ("declaration", "parameter_declaration", "optional_parameter_declaration", "type_definition")


def any_read(loops_x: bool) -> re.Pattern[str]:
    """What may read an axis that is looped."""
    return _ANY_READ if loops_x else _ANY_READ_BUT_X


def require_no_hidden_reads(analysis: Analysis, kernel: Kernel, loops_x: bool) -> None:
    _Search(analysis, kernel, any_read(loops_x)).run()


class _Search:
    def __init__(self, analysis: Analysis, kernel: Kernel, read: re.Pattern[str]) -> None:
        self.sources, self.kernel, self.trace, self.read = analysis.sources, kernel, kernel.views[0].trace, read
        self.home = kernel.function.syntax.file.path
        self.followed = {call.syntax: call.followed for call in self.trace.calls if call.followed}
        self.unread: list[Function] = []
        """Functions that may run, and whose reads the patch does not redirect."""
        self.seen_types: set[tuple[Function, str]] = set()

    def run(self) -> None:
        for function in self.trace.functions:
            self._search(function)
        for function in self.unread:
            if self.read.search(function.syntax.text):
                raise NoFix(f"it may reach {function.name}, which reads the grid, through a call that is not read")
            self._search(function)

    def _search(self, function: Function) -> None:
        if hazard := _UPSET.search(function.header + function.syntax.text):
            raise NoFix(f"{function.name} uses {hazard[0]}, which a loop over blocks would upset")
        if signal := _SIGNAL.search(function.syntax.text):
            raise NoFix(f"{function.name} uses {signal[0]}, so a loop would signal before its work is done")
        if function.syntax.error:
            raise NoFix(f"{function.name} does not parse, and may read the grid")
        self._search_hidden_branches(function)
        self._search_other_definitions(function)
        for part in function.syntax.walk():
            if part.kind == "gnu_asm_expression":
                _search_assembly(function, part["assembly_code"])
            elif part.kind == "call_expression":
                self._search_call(function, part)
            elif part.kind in ("declaration", "compound_literal_expression") and _constructs(part):
                self._search_type(function, part["type"])

    def _search_hidden_branches(self, function: Function) -> None:
        """Their plain reads are redirected by text, but nothing else in them is."""
        span, file = function.syntax.span, function.syntax.file
        hidden = (b for b in file.branches if b.hidden and b.condition != "0")
        for branch in (b for b in hidden if span and span.start < b.start < span.end):
            if not self._is_free_text(PLAIN_READ.sub("", file.bare[branch.start : branch.end])):
                raise NoFix(f"{function.name} may read the grid in an #if branch that is not read")

    def _search_other_definitions(self, function: Function) -> None:
        """Of a macro's definitions under `#if`, only one is expanded."""
        span = function.syntax.span
        words = re.findall(r"\w+", self.sources.file(span.path).bare[span.start : span.end]) if span else []
        for name in dict.fromkeys(words):
            if len(bodies := self._macro_bodies(name)) > 1 and any(map(self.read.search, bodies)):
                raise NoFix(f"{function.name} reads the grid in a macro, {name}, that has several definitions")

    def _macro_bodies(self, name: str) -> set[str]:
        paths = self.sources.closure(self.home) if name in self.sources.macro_names(self.home) else ()
        macros = (macro for path in paths for macro in self.sources.file(path).macros.get(name, ()))
        return {macro.file.bare[macro.start : macro.end].strip() for macro in macros}

    def _is_free_text(self, text: str, within: frozenset[str] = frozenset()) -> bool:
        """For code that has no tree. `within` are the macros that lead to it."""
        if self.read.search(text) or _UPSET.search(text):
            return False
        called = set(_CALLED.findall(text))
        for name in set(re.findall(r"\w+", text)) - within:
            if bodies := self._macro_bodies(name):
                if not all(self._is_free_text(body, within | {name}) for body in bodies):
                    return False
            elif name in called and (defined := [f for f in self._functions(name) if f.body]):
                self._add(f for f in defined if f.on_device)
            elif name in called and not (_is_free(name) or types.builtin(name)):
                return False
        return True

    def _search_call(self, function: Function, call: Syntax) -> None:
        callee = call["function"]
        while callee.kind == "parenthesized_expression" and callee.children:
            callee = callee.children[-1]
        if callee.kind == "lambda_expression" or callee.kind.endswith("_type") or callee.kind == "sized_type_specifier":
            return
        name = callee.last_name.text
        if callee.kind == "field_expression":
            if not self._is_of_library(function, callee["argument"]) or name in ("block_index", "dim_blocks"):
                self._search_method(function, call, callee["argument"], name)
        elif any(p.name == name and not p.is_type for p in function.template_parameters) or _local(function, name):
            self._search_indirect(function, call, name)
        elif self._functions(name):
            if not self._is_settled(function, call):
                self._reach(name, call, methods=False)
        elif not _is_free(name) and self._macro_bodies(name):
            if not self._is_free_text(name):
                raise NoFix(f"it uses {name}, a macro that is not expanded and may read the grid")
        elif not (_is_free(name) and intrinsics.LIBRARY_SCOPE.fullmatch(_scope(callee))):
            self._search_type(function, callee, "calls")

    def _search_method(self, function: Function, call: Syntax, owner: Syntax, name: str) -> None:
        """The project's methods of that name stand for it only if its object is of one of the project's types."""
        self._reach(name, call, methods=True)
        while owner.kind in ("subscript_expression", "parenthesized_expression"):
            owner = owner.get("argument") or owner.children[-1]
        if owner.kind == "cast_expression":
            self._search_type(function, owner["type"]["type"], "uses")
        elif local := _local(function, owner.text):
            self._search_type(function, local.declaration["type"], "uses")
        elif call not in self.followed and owner.kind != "this":
            raise NoFix(f"it calls the method {name}, which is not read and may read the grid")

    def _is_settled(self, function: Function, call: Syntax) -> bool:
        """Floats handed to an overload that takes floats rule out those for vectors and halves, in every launch."""
        visits = [visit for visit in self.trace.calls if visit.syntax == call]
        is_fixed = function.template is None and function.owner is None and function not in self.unread
        on_floats = all(value.type == types.FLOAT for visit in visits for value in visit.arguments)
        callees = self.followed.get(call, ())
        taken = (parameter for callee in callees for parameter in callee.parameters)
        takes_floats = all(p.declaration.compact in (f"float{p.name}", f"constfloat{p.name}") for p in taken)
        return bool(callees) and is_fixed and on_floats and takes_floats

    def _functions(self, name: str) -> list[Function]:
        return self.sources.functions(self.home, name) if name.isidentifier() else []

    def _reach(self, name: str, call: Syntax, methods: bool) -> None:
        followed = self.followed.get(call, ())
        found = [f for f in self._functions(name) if f.body and not f.is_kernel and (f.owner or not methods)]
        if not found and not followed:
            raise NoFix(f"it calls {name}, whose body is not in sight and may read the grid")
        fitting = [f for f in found if f.accepts(len(call["arguments"].children)) or f.is_variadic]
        self._add(f for f in [f for f in fitting if f.on_device] or fitting if f not in followed)

    def _search_indirect(self, function: Function, call: Syntax, name: str) -> None:
        """A call of a variable, a parameter or a local alias. Another launch may hand in another function."""
        local = _local(function, name)
        if local and is_alias(local):
            return self._search_type(function, local.declaration["type"])
        if local and local.initializer and local.initializer.kind == "lambda_expression":
            return None
        is_constant = local is None or local.has("constexpr")
        if not is_constant and not any(c.syntax == call and c.is_read for c in self.trace.calls):
            raise NoFix(f"it calls {name}, whose body is not in sight and may read the grid")
        if not self._handed and is_constant:
            raise NoFix(f"it calls {name}, whose body is not in sight and may read the grid")
        return self._add(f for f in self._handed if f.accepts(len(call["arguments"].children)))

    @cached_property
    def _handed(self) -> list[Function]:
        """The device functions that a launch could hand in: call operators, and those named without being called."""
        users = (self.kernel.function, *(launch.trace.function for launch in self.kernel.launches))
        paths = {path for user in users for near in self.sources.reach(user) for path in self.sources.closure(near)}
        files = [self.sources.file(path) for path in sorted(paths)]
        if any(_DEVICE_LAMBDA.search(file.bare) for file in files):
            raise NoFix("it may be handed a lambda from host code, which is not read and may read the grid")
        named = {word for file in files for word in re.findall(r"\b\w+\b(?=\s*(?:<[^;(){}]*>\s*)?[,;:>)}])", file.bare)}
        functions = (f for file in files for f in self.sources.declarations(file.path).functions)
        on_device = (f for f in functions if f.body and f.on_device and not f.is_kernel)
        return [f for f in on_device if f.name in named or f.name == "operator()"]

    def _search_type(self, function: Function, spelled: Syntax, verb: str = "constructs") -> None:
        """Its constructors and operators run with no sign of it in the text."""
        name = spelled.last_name.text
        if _is_plain(spelled) or any(p.name == name for p in function.template_parameters):
            return
        if (function, name) in self.seen_types:
            return
        self.seen_types.add((function, name))
        if (members := _local_aggregate(function, name)) is not None:
            for member in members:
                self._search_type(function, member)
            return
        local = _local(function, name)
        found = [local] if local else self.sources.lookup(self.home, name) if name.isidentifier() else []
        aliases = [item for item in found if isinstance(item, Declared) and is_alias(item)]
        structs = [item for item in found if isinstance(item, Struct)]
        if not aliases and not structs and not self._has_no_body(function, name):
            raise NoFix(f"it {verb} {name}, whose body is not in sight and may read the grid")
        for alias in aliases:
            if (target := alias.declaration["type"]).last_name.text != name and not alias.layer("pointer"):
                self._search_type(function, target.get("type") or target)
        for struct in structs:
            methods = (f for f in self.sources.declarations(struct.syntax.file.path).functions if f.owner == name)
            unseen = (f for f in methods if f.name == name or not f.name.isidentifier())
            self._add(f for f in unseen if f.body and f not in self.trace.functions)

    def _has_no_body(self, function: Function, name: str) -> bool:
        """Whether a type is an enumeration, a template's parameter, or one of clang's vectors."""
        word = re.escape(name)
        pattern = re.compile(rf"\b(?:typename|class|enum)\s+{word}\b(?!\s*(?:::|<))|\b{word}\s+__attribute__.*vector")
        paths = {*self.sources.closure(function.syntax.file.path), *self.sources.closure(self.home)}
        return any(pattern.search(self.sources.file(path).bare) for path in paths)

    def _is_of_library(self, function: Function, owner: Syntax, depth: int = 0) -> bool:
        """Whether a method's object is a group of threads, an atomic, or another that never looks at the grid."""
        made = owner["function"] if owner.kind == "call_expression" else owner
        if intrinsics.GRID_FREE_TYPES.fullmatch(made.compact):
            return True
        local = _local(function, made.text) if made.kind.endswith("identifier") and depth < 3 else None
        if local is None:
            found = self.sources.lookup(self.home, made.last_name.text) if made.last_name.text.isidentifier() else []
            aliased = [i.declaration["type"].compact if isinstance(i, Declared) and is_alias(i) else "" for i in found]
            return bool(aliased) and all(map(intrinsics.GRID_FREE_TYPES.fullmatch, aliased))
        spelled = local.declaration["type"]
        source = local.initializer if spelled.text == "auto" else spelled.get("type") or spelled
        return source is not None and self._is_of_library(function, source, depth + 1)

    def _add(self, functions: Iterator[Function]) -> None:
        self.unread += [function for function in dict.fromkeys(functions) if function not in self.unread]


def _search_assembly(function: Function, code: Syntax) -> None:
    if hazard := _IN_ASSEMBLY.search(intrinsics.assembly_text(code)):
        raise NoFix(f"{function.name} has {hazard[0]} in its assembly, which may read the grid")
    if any(part.kind == "identifier" for part in code.walk()):
        raise NoFix(f"{function.name} has assembly that is not in sight, and may read the grid")


def _constructs(syntax: Syntax) -> bool:
    """False for pointers, references and shared memory, and for a copy of a value, whose own making is searched."""
    items = [item for item in declared(syntax) if not (item.layer("pointer") or item.layer("reference"))]
    made = (item.initializer for item in items if not item.has("__shared__"))
    return syntax.kind != "declaration" or any(source is None or source.kind.endswith("_list") for source in made)


def _is_plain(spelled: Syntax) -> bool:
    is_keyword = spelled.kind in ("primitive_type", "sized_type_specifier", "decltype") or spelled.get("body")
    is_known = types.builtin(spelled.last_name.text) or intrinsics.GRID_FREE_TYPES.fullmatch(spelled.compact)
    return bool(is_keyword or is_known)


def _local_aggregate(function: Function, name: str) -> list[Syntax] | None:
    """The types of the fields, if the function defines a struct or a union of that name with nothing but fields."""
    defined = (part for part in function.syntax.walk() if part.kind in _AGGREGATES and part.get("body"))
    structs = [struct for struct in defined if (own := struct.get("name")) and own.text == name]
    if not structs or any(re.search(r"[(=]|\{.*\{|^[^{]*:", struct.compact) for struct in structs):
        return None
    fields = [field for struct in structs for field in struct["body"].children]
    return [field["type"] for field in fields] if all(field.kind == "field_declaration" for field in fields) else None


def _is_free(name: str) -> bool:
    known = (intrinsics.GRID_FREE, intrinsics.ATOMIC, intrinsics.LOADS, intrinsics.STORES)
    return name in intrinsics.CASTS or any(pattern.fullmatch(name) for pattern in known)


def _scope(callee: Syntax) -> str:
    return callee.compact.partition("<")[0].rpartition("::")[0].removeprefix("::")


def _local(function: Function, name: str) -> Declared | None:
    """A parameter, a variable or an alias of the function."""
    for part in function.syntax.walk():
        if part.kind == "alias_declaration" and part["name"].text == name:
            return Declared(part, part["name"])
        if part.kind in _DECLARATIONS and (found := [item for item in declared(part) if item.name == name]):
            return found[0]
    return None
