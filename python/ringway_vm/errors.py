"""The errors of this package."""


class GuestError(Exception):
    """A guest could not be built, started or reached."""


class DeadlineError(GuestError):
    """Something did not finish in time."""


class CommandError(GuestError):
    """A command in the guest exited with a status other than zero."""
