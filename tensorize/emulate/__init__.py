"""Run generated code without its chip."""
