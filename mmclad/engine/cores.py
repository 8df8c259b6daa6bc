"""What this process has of the machine: its place among those of a job, and the cores that it may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mmclad.errors import InputError

_VARIABLES = dict(
    pytorch=('RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    slurm=('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
)


@dataclass(frozen=True)
class Launch:
    """How this process was started. Without a launcher it is the only one."""

    launcher: str = 'none'
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def of(cls, launcher: str | None) -> 'Launch':
        """What the launcher's variables say. None stands for torchrun, if that started the process."""
        launcher = launcher or ('pytorch' if 'TORCHELASTIC_RUN_ID' in os.environ else 'none')
        if launcher == 'none':
            return cls()
        if launcher not in _VARIABLES:
            raise InputError(f'--launcher must be none, pytorch or slurm, and is "{launcher}".')
        if unset := [name for name in (*_VARIABLES[launcher], 'MASTER_ADDR', 'MASTER_PORT') if name not in os.environ]:
            script = 'slurm_train.sh' if launcher == 'slurm' else 'dist_train.sh'
            raise InputError(f'--launcher {launcher} needs {", ".join(unset)} to be set. Start it with tools/{script}.')
        return cls(launcher, *(int(os.environ[name]) for name in _VARIABLES[launcher]))

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes and prints."""
        return self.rank == 0


def allowed_cores() -> int:
    """The cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1


def usable_cores(root: Path = Path('/')) -> int:
    """As ``allowed_cores``, but no more than the tightest quota of this process's control groups, rounded up."""
    return min([allowed_cores(), *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    for folder in _control_groups(root):
        for names in (['cpu.max'], ['cpu.cfs_quota_us', 'cpu.cfs_period_us']):  # versions 2 and 1
            with suppress(OSError, ValueError):  # no quota is "max" or -1
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and those above them. In a container, its own group may be mounted as the top one."""
    with suppress(OSError):
        for line in (root / 'proc/self/cgroup').read_text().splitlines():
            _, controllers, name = line.split(':', 2)
            if not controllers or 'cpu' in controllers.split(','):
                group = PurePosixPath(name.lstrip('/'))
                yield from (root / 'sys/fs/cgroup' / controllers / each for each in (group, *group.parents))
