"""The one error that means "the input is wrong", as opposed to "the program is"."""


class InputError(ValueError):
    """A config, file or argument that cannot be used. The message names the cause and the place."""
