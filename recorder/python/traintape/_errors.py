"""The exceptions that a program may want to catch."""


class NonFiniteError(FloatingPointError):
    """A NaN or Inf has done harm in a run that was recorded with `on_non_finite="stop"`."""

    __module__ = "traintape"
