"""The artifact format, and loading and running it. Imports no compiler."""
