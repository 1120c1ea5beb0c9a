"""Generation as one more strategy: the weights switch into a layout for decoding, and all devices sample."""
