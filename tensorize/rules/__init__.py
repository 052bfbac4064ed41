"""Find contractions and map them on instructions."""
