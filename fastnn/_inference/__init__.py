"""Compiled models: importers, quantization and prediction."""
