"""Models in Flax NNX. They name their axes and hold no strategy."""
