"""Whether the host's CPUs have had any time to spare."""

from dra_driver.host import sysfs

_IDLE_SHARE = 0.05


class CpuLoad:
    """CpuLoad looks at the time since it was made."""

    def __init__(self) -> None:
        self._idle, self._total = _ticks()

    def is_saturated(self) -> bool:
        idle, total = _ticks()
        return idle - self._idle < _IDLE_SHARE * (total - self._total)


def _ticks() -> tuple[int, int]:
    """The first line has user, nice, system, idle, iowait, irq, softirq and stolen time."""
    ticks = [int(each) for each in sysfs.text("/proc/stat").partition("\n")[0].split()[1:9]]
    return sum(ticks[3:5]), sum(ticks)
