"""Text from a compiled language model. Nothing here needs the compiler."""
