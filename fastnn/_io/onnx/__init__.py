"""ONNX import and export. Only this package imports `onnx`."""
