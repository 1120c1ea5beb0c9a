"""The compiled programs of a training step, and the step that switches among them."""
