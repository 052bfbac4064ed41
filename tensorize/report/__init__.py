"""What `check` found, as objects, JSON and terminal text."""
