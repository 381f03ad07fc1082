"""Starts each process of a test node. On a node with a made-up GPU, it stands in for the measuring."""

import json
import os
import sys
import time
from pathlib import Path

# A node has none of kpatch's dependencies. Without torch and numpy, a worker starts sooner.
for name in ("libcst", "numpy", "pathspec", "rich", "torch", "tree_sitter", "typer", "unidiff"):
    sys.modules[name] = None


def stand_in(serve):
    from patcher.verify.cuda import jobs as cuda_jobs
    from patcher.verify.messages import Machine, Result
    from patcher.verify.verdicts import Evidence, Verdict

    node, gpu, real = os.environ["NODE_NAME"], os.environ.get("NODE_GPU"), serve._outcome
    desk = Path(os.environ["NODE_DESK"])

    def outcome(job, machine, progress):
        native = isinstance(job, cuda_jobs.Job)
        files = [] if native else [trial.recording for trial in job.trials if trial.recording]
        entry = {"node": node, "pid": os.getpid(), "code": serve.__file__, "environment": dict(os.environ)}
        entry["recordings"] = {file: Path(file).read_text() for file in files}
        entry["targets"] = [program.ptx.split(".target ")[1].split()[0] for program in job.programs] if native else []
        entry["root"] = None if native else job.original.import_root
        with (desk / "jobs").open("a") as journal:
            journal.write(json.dumps(entry) + "\n")
        progress.stage("running the patch", 60, blames_patch=True)
        if (desk / "crash").exists():
            os.abort()
        while (desk / f"hold-{node}").exists():
            time.sleep(0.02)
        if not gpu:
            return real(job, machine, progress)
        ratio, reached = float(os.environ["NODE_RATIO"]), frozenset(range(len(job.lines if native else job.trials)))
        if ratio > 1 + job.max_slowdown / 100:
            return Result(Evidence(Verdict.REJECTED, f"it is {ratio - 1:.0%} slower", ratio, too_slow=True))
        return Result(Evidence(Verdict.VERIFIED, time_ratio=ratio), reached, reached)

    def probe():
        if (desk / f"unplug-{node}").exists():
            return Machine("triton 0", lack="there is no GPU")
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
        return Machine("triton 0", gpu, 2**34, arch=os.environ["NODE_ARCH"])

    serve._outcome = outcome
    serve._probe = probe if gpu else serve._probe


def die_if_asked():
    asked = Path(os.environ["NODE_DESK"], "kill-fork")
    if asked.exists():
        asked.unlink()
        os._exit(1)


if "--mode=proxy" in sys.orig_argv:
    os.register_at_fork(after_in_child=die_if_asked)

if any("patcher.verify.worker.serve" in word for word in sys.orig_argv):
    from patcher.verify.worker import serve

    stand_in(serve)
