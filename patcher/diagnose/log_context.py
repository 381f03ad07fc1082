"""What was running, and on which GPU, at each point of a log."""

import re
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import TypeVar

from patcher.diagnose.log_faults import Fault, Kind, Reporter
from patcher.diagnose.log_lines import Line
from patcher.diagnose.log_names import base_name

CUES = (
    *("gfx", "NVIDIA ", "Tesla ", "Quadro ", "Radeon", "Instinct", "+ ", "$ ", "# ", "##["),
    *("Start", "Test ", "RUN ", "OK ]"),
    *("py::", "___ ", "=== ", "](", "Traceback", "ShaderName", "Kernel Name", "_BLOCKING", "_SERIALIZE", "MIOpenD"),
)
_KEPT = 256
_LISTING_LINES = 300
_TRACEBACK_LINES = 400

_GFX = re.compile(r"(?<![A-Za-z0-9])gfx(?:9\d[\da-f]|1\d{3}|[78]\d\d)(?![0-9a-z])")
_MODEL = re.compile(
    r"\b(?:NVIDIA|Tesla|Quadro) (?:GeForce )?"
    r"((?:[RG]TX (?:PRO )?)?[A-Z]{0,2}\d{1,4}[A-Z]?(?: Ti| SUPER| Ada)?)(?![\w.])"
    r"|\b(?:Instinct|Radeon(?: PRO| Pro)?) (MI\d{2,3}[AX]?|RX \d{3,4}(?: XTX?)?|[WV]\d{3,4}|VII)\b"
)
# Logs name an Instinct card by either, and must compare equal.
_ARCHITECTURES = {"MI10": "gfx908", "MI21": "gfx90a", "MI25": "gfx90a", "MI30": "gfx942", "MI32": "gfx942"}
_LISTED = re.compile(r"(?i)\bname\s*:|\b(?:device|gpu) ?\d*\s*:|^\|\s+\d+\s|gcnArchName|GPU models")
_BUILT_FOR = re.compile(
    r"(?i)offload-arch|_targets?\b|-target|_arch|mcpu|override|building|compiling|/\S{0,80}gfx|skip"
)
_SHELL = re.compile(r"(?:\++ |\$ |##\[group\]Run |##\[command\]|[\w.-]+@\S+[$#] |Starting program: )([\w./].*)")
_CHORE = re.compile(
    r"(?:sudo )?(?:\S*/)?(?:echo|printf|cat|tail|head|tee|grep|sed|awk|dmesg|journalctl|export|set|unset|cd|ls|rm|cp|mv"
    r"|mkdir|exit|true|false|test|\[+|sleep|kill|source|git|tar|date|pip3?|nvidia-smi|rocm-smi|rocminfo)(?: |$)"
    r"|\w+=\S*$|[\w-]+/[\w/-]+@|[\w.-]+==\d|env$|Exception Group"
)
_CTEST = re.compile(r"Start +(\d{1,9}): (\S+)$|(?:\d+/\d+ +|(?=.* \.\.\.))Test +#(\d{1,9}): (\S+)")
_TEST = re.compile(r"\[ RUN +\] (\S+)|_{3,} (\S.*?) _{3,}$|(?:FAILED |ERROR )?(\S+\.py::[^\s\[]+(?:\[[^]]*\])?)")
_TEST_OVER = re.compile(r"\[ +OK \]|(?:PASSED|SKIPPED)\b[^a-z]{0,60}$")
_NEW_PROCESS = re.compile(r"=+ (?:test session starts|COMPUTE-SANITIZER|CUDA-MEMCHECK)")
_BLOCKING = re.compile(r"(?:(?:CUDA|HIP)_LAUNCH_BLOCKING|AMD_SERIALIZE_KERNEL)(?:=|: )['\"]?(\d)")
_ADVICE = re.compile(r"(?i)consider|debugging|\b(?:try|pass|passing|setting|with)\b")
_LAUNCH = re.compile(r"(?:>\s+)?(?:\w+ = )?(?:\w+\.)*(\w+)\[.{1,200}\]\(")
_DISPATCH = re.compile(r"(?:ShaderName|Kernel Name) ?: (.+)")

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(table: "OrderedDict[Key, Value]", key: Key, value: Value) -> None:
    """The oldest entry makes room, so that no table grows with the log."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > _KEPT:
        table.popitem(last=False)


@dataclass(frozen=True)
class Scope:
    """One run of one program. ctest runs each test as a program of its own, several at a time."""

    run: int
    ctest: int | None
    attempt: int


@dataclass(frozen=True)
class _Ctest:
    name: str
    attempt: int = 0
    has_result: bool = True


class Context:
    def __init__(self) -> None:
        self.run = 0
        """Counts the programs started, since an echo never comes from a later one."""
        self.gpus: OrderedDict[str, None] = OrderedDict()
        self.commands: OrderedDict[str, None] = OrderedDict()
        self._listed: list[str] = []
        self._listed_at = (0, 0)
        self._mentioned: str | None = None
        self._command: str | None = None
        self._test: str | None = None
        self._ctest: int | None = None
        self._ctests: OrderedDict[int, _Ctest] = OrderedDict()
        self._ctest_commands: OrderedDict[int, str] = OrderedDict()
        self._blocking = self._blocking_once = False
        self._launches: OrderedDict[str, tuple[int, str]] = OrderedDict()
        self._dispatches: OrderedDict[str, str] = OrderedDict()

    @property
    def gpu(self) -> str | None:
        """A list of devices outranks a mention in passing, as in a job's name."""
        architectures = [model for model in self._listed if model.startswith("gfx")]
        return " + ".join(sorted(architectures or self._listed)) or self._mentioned

    def scope(self, line: Line) -> Scope:
        number = line.label if line.label in self._ctests else self._ctest
        return Scope(self.run, number, 0 if number is None else self._ctests[number].attempt)

    def read(self, line: Line) -> bool:
        """Whether the line is a command, whose words are then no message."""
        text = line.text
        self._read_gpu(line)
        shell = _SHELL.match(text)
        is_program = bool(shell and not _CHORE.match(shell[1]))
        if shell and is_program:
            self._start()
            self._command, self._ctest, self._blocking_once = shell[1][:300], None, False
            self._ctests.clear()
            self._ctest_commands.clear()
            remember(self.commands, self._command, None)
        elif _NEW_PROCESS.match(text) and line.rank is None and line.label is None:
            self._start()
        elif ctest := _CTEST.match(text):
            self._read_ctest(int(ctest[1] or ctest[3]), (ctest[2] or ctest[4])[:300], is_result=bool(ctest[3]))
        elif text.startswith("Test command: ") and line.label is not None:
            remember(self._ctest_commands, line.label, text.removeprefix("Test command: ")[:300])
            remember(self.commands, self._ctest_commands[line.label], None)
        elif text.startswith("MIOpenDriver "):
            self._start()
            self._command = text[:300]
        elif _TEST_OVER.search(text):
            self._test = None
        elif test := _TEST.match(text):
            self._test = (test[1] or test[2] or test[3].partition("::")[2].replace("::", "."))[:300]
        elif launch := _LAUNCH.match(text):
            remember(self._launches, line.process, (line.number, launch[1][:200]))
        elif text.startswith("Traceback"):
            self._launches.pop(line.process, None)
        elif (dispatch := _DISPATCH.search(text)) and (name := base_name(dispatch[1])):
            remember(self._dispatches, line.process, name)
        if (blocking := _BLOCKING.search(text)) and not _ADVICE.search(text):
            # AMD_SERIALIZE_KERNEL=1 waits before a launch only.
            on = blocking[1] in ("23" if "SERIALIZE" in blocking[0] else "1")
            self._blocking, self._blocking_once = (self._blocking, on) if is_program else (on, False)
        elif shell and re.match(r"unset .*_(?:BLOCKING|SERIALIZE)", shell[1]):
            self._blocking = False
        return bool(shell)

    def placed(self, fault: Fault, line: Line) -> Fault:
        """With what the lines before it say."""
        command, test, rank = self._command, self._test, line.rank
        if (ctest := self.scope(line).ctest) is not None:
            command = self._ctest_commands.get(ctest, self._ctests[ctest].name)
            test = test or self._ctests[ctest].name
        elif rank is None:
            rank = line.label
        kernel, last = fault.kernel, self._dispatches.get(line.process)
        blocking = self._blocking or self._blocking_once
        if blocking and fault.reporter is Reporter.HSA:
            kernel = kernel or last
        number, launched = self._launches.pop(line.process, (0, None))
        # A refusal comes from the launch itself. Any other error is an earlier kernel's, unless each is waited for.
        is_own = "Triton Error" in fault.message and (blocking or fault.kind is Kind.LAUNCH)
        if is_own and line.number - number < _TRACEBACK_LINES:
            kernel = launched
        last = None if kernel else last
        return replace(fault, gpu=self.gpu, command=command, test=test, rank=rank, kernel=kernel, last_launched=last)

    def _start(self) -> None:
        self.run += 1
        self._test = None
        self._launches.clear()
        self._dispatches.clear()

    def _read_ctest(self, number: int, name: str, is_result: bool) -> None:
        """An attempt has one start and one result, and a log may lack either."""
        last = self._ctests.get(number, _Ctest(name))
        goes_on = is_result and not last.has_result
        attempt = last.attempt if goes_on else last.attempt + 1
        self._ctest, self._test = number, None
        remember(self._ctests, number, _Ctest(name, attempt, is_result))
        remember(self.commands, name, None)

    def _read_gpu(self, line: Line) -> None:
        models = set(_GFX.findall(line.text)) or {
            _ARCHITECTURES.get(amd[:4], amd) or nvidia for nvidia, amd in _MODEL.findall(line.text)
        }
        if len(models) != 1 or _BUILT_FOR.search(line.text):
            return
        (model,) = models
        if not _LISTED.search(line.text):
            self._mentioned = model
        else:
            run, number = self._listed_at
            if run != self.run or line.number - number > _LISTING_LINES:
                self._listed = []
            elif self._listed:
                self.gpus.pop(self.gpu or model, None)  # The list goes on.
            self._listed_at = self.run, line.number
            if model not in self._listed and len(self._listed) < 8:
                self._listed.append(model)
        remember(self.gpus, self.gpu or model, None)
