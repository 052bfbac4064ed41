"""Map the contractions of a model on matrix instructions."""
