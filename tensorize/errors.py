"""The errors that users can cause. Each message names the cause and the fix."""


class TensorizeError(Exception):
    """Bad input or usage."""

    exit_status = 2


class MissingToolError(TensorizeError):
    """A tool or a device is missing."""

    exit_status = 3


class NotEmulatedError(TensorizeError):
    """The emulator has no semantics for an instruction."""
