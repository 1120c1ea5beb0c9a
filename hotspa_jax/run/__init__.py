"""What surrounds a run: its folder, its log and what it shows."""
