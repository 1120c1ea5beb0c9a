"""Jobs of many processes: starting and supervising them, and joining one that any launcher started."""
