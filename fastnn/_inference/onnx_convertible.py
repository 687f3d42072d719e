"""The methods that skl2onnx looks up on an estimator. They import it only when it calls them."""

from __future__ import annotations

from collections.abc import Callable


class OnnxConvertible:
    """Lets `skl2onnx.to_onnx` convert a class with `get_model_definition` or `get_affine_map`."""

    def onnx_parser(self) -> Callable[..., object]:
        """Return the function that declares this estimator's outputs to skl2onnx."""
        from fastnn._inference.to_skl2onnx import create_parser

        return create_parser(self)

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """Return skl2onnx's shape calculator for this estimator."""
        from fastnn._inference.to_skl2onnx import check_inputs

        return check_inputs

    def onnx_converter(self) -> Callable[..., None]:
        """Return the function that adds this estimator's nodes to skl2onnx's graph."""
        from fastnn._inference.to_skl2onnx import convert_operator

        return convert_operator
