"""The two ways in which a measurement does not come about."""

from ringway.errors import RingwayError


class BenchmarkError(RingwayError):
    """Something that should have worked did not."""


class CannotRunError(BenchmarkError):
    """This machine or this program lacks what the work needs. The message is the reason."""
