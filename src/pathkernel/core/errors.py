"""What goes wrong. Every message names the cause and the fix."""


class PathKernelError(ValueError):
    """Input that pathkernel cannot give a right answer for."""


class RecordingError(PathKernelError):
    """A training loop that cannot be followed."""


class ReplayError(PathKernelError):
    """A replay that differs from the recording by more than rounding."""


class FormatError(PathKernelError):
    """A run folder that is damaged, or is not one."""
