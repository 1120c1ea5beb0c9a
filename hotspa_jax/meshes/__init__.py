"""Strategies, how they are placed on devices, and the layouts of weights that follow."""
