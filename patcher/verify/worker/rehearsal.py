"""Runs a script on the GPU with smaller integers, so that its launches can be recorded."""

import json
import sys
from pathlib import Path

from triton.runtime.autotuner import Autotuner

from patcher.calls.script import Script


def main() -> None:
    settings = json.loads(sys.argv[1])
    script = Script.read(Path(settings["script"]))
    script.enter(settings["root"])
    # Tuning would compile every config, and only one launch of a kind is kept.
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, keywords: list(prune(tuner, keywords))[:1]
    script.run(settings["values"])
