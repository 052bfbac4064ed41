"""From a GPU kernel's estimated cycles to a time, which can be held against a measured one."""

from tensorize.kernels.simt.device import Pace
from tensorize.targets.roofline import Peaks


def seconds_of(cycles: float, nbytes: int, pace: Pace, peaks: Peaks) -> float:
    """Of one launch that moves so many distinct bytes."""
    nanoseconds = max(
        cycles / pace.cycles_per_nanosecond, nbytes / (pace.bandwidth_share * peaks.bandwidth)
    )
    return (pace.launch / pace.cycles_per_nanosecond + nanoseconds) / 1e9
