"""One module a command: its docstring is the summary, `declare` adds its arguments, and `run` does it.

`run` imports what is heavy, so that `hotspa --help` and a launcher start quickly.
"""
