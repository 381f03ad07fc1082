"""Running Triton kernels under one autotune config, since tuning them takes minutes."""

import contextlib
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources


def fix_config(place: float) -> None:
    """A kernel gets the config at this fraction of its list, or the next one that fits."""

    def run(tuner: Any, /, *args: object, **keywords: object) -> object:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(keywords))
        start = round(place * (len(configs) - 1))
        for config in configs[start:] + configs[:start][::-1]:
            tuner.best_config = config
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **keywords, **config.all_kwargs()})
            with contextlib.suppress(OutOfResources):
                return tuner.fn.run(*args, **keywords, **config.all_kwargs())
        raise RuntimeError("no config fits this GPU")

    Autotuner.run = run
