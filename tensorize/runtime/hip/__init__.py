"""Run artifacts on an AMD GPU through HIP, with no compiler."""

from tensorize.runtime.hip.driver import Driver


def describe_devices() -> str:
    """Raises MissingToolError if there is no AMD GPU."""
    driver = Driver()
    return f"HIP {driver.version}: " + ", ".join(f"{x.name} ({x.chip})" for x in driver.gpus)
