"""Build, check and time a configuration."""
