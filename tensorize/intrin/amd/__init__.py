"""AMD's matrix instructions."""
