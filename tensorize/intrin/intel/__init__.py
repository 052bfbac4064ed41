"""Intel's matrix instructions."""
