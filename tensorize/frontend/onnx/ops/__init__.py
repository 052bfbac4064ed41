"""What each operator means: one file for each family of operators."""
