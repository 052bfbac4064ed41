"""Make the code for a mapping and a configuration."""
