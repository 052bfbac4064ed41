"""What every layer needs: errors, files, memory, the host and integer helpers."""
