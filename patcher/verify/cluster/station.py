"""What runs on a node: a worker pool, on the one GPU that Ray shows it. It needs none of kpatch's dependencies."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from patcher.errors import KpatchError
from patcher.verify.jobs import Job, Trial
from patcher.verify.messages import AnyJob, Machine, Result
from patcher.verify.pool import Pool


@dataclass(frozen=True)
class Parcel:
    """A job with the files that it names."""

    job: AnyJob
    recordings: Mapping[str, bytes]

    @classmethod
    def of(cls, job: AnyJob) -> "Parcel":
        paths = [trial.recording for trial in job.trials if trial.recording] if isinstance(job, Job) else []
        return cls(job, {path: Path(path).read_bytes() for path in paths})

    def unpacked(self, folder: Path) -> AnyJob:
        if not isinstance(job := self.job, Job):
            return job
        copies = {path: folder / f"{index}.pt" for index, path in enumerate(self.recordings)}
        for path, copy in copies.items():
            copy.write_bytes(self.recordings[path])

        def moved(trials: tuple[Trial, ...]) -> tuple[Trial, ...]:
            return tuple(replace(t, recording=str(copies[t.recording])) if t.recording else t for t in trials)

        return replace(job, trials=moved(job.trials), timings=tuple(map(moved, job.timings)))


def this_node() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


class Station:
    def __init__(self, wanted: int) -> None:
        self._pool = Pool(wanted)

    def open(self) -> tuple[str, Machine, int]:
        """Its node, the machine, and how many jobs it takes at a time."""
        self._pool.__enter__()
        return this_node(), self._pool.machine, self._pool.size

    def run(self, parcel: Parcel) -> Result:
        with tempfile.TemporaryDirectory(dir=self._pool.folder) as folder:
            result = self._pool.run(parcel.unpacked(Path(folder)))
        # A node that goes down, or loses its GPU, takes its workers first. So a job is blamed for a worker's end only
        # if the node can then start another.
        if result.broken and self._pool.add_worker().gpu != self._pool.machine.gpu:
            raise KpatchError("its GPU is gone")
        return result

    def close(self) -> None:
        self._pool.close()
