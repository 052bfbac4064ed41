"""What the targets of all GPU vendors share."""
