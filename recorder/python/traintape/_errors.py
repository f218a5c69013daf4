"""The exceptions that a program may want to catch."""


class NonFiniteError(FloatingPointError):
    """Raised under `on_non_finite="stop"` when a NaN or Inf reaches the loss, a gradient, a weight or a buffer."""

    __module__ = "traintape"
