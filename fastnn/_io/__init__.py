"""Model files and exchange formats."""
