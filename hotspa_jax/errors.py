"""The errors that a user can act on, which the command line prints without a traceback."""


class InputError(ValueError):
    """A config, file or argument that cannot be used. The message names the cause and the place."""


class RunError(RuntimeError):
    """A run that started well cannot go on, as when it diverges or its disk is full."""


class DivergenceError(RunError):
    """The gradient has stopped being finite. Running the same steps again would not help."""
