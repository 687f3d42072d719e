"""scikit-learn's protocol for a transformer's parameters and output, without importing it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from fastnn._types import Array

if TYPE_CHECKING:
    from sklearn.utils import Tags

OUTPUT_FORMATS = ("default", "pandas", "polars")


class Transformer:
    _parameter_names: ClassVar[tuple[str, ...]] = ()
    _sklearn_output_config: dict[str, str] | None = None  # `clone` copies it by this name

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name.

        Parameters
        ----------
        deep : bool, default True
            Ignored, as a step contains no estimator.

        Returns
        -------
        dict
        """
        return {name: getattr(self, name) for name in self._parameter_names}

    def set_params(self, **params: object) -> Self:
        """Change constructor arguments. They take effect at the next fit.

        Parameters
        ----------
        **params
            The new values, by name.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the constructor has no such parameter.
        """
        if unknown := sorted(params.keys() - self._parameter_names):
            raise ValueError(
                f"{type(self).__name__} has no parameter {unknown[0]!r}; "
                f"it has {self._parameter_names}"
            )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the type that `transform` and `fit_transform` return.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            "default" is an ndarray. None changes nothing.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `transform` is another value.
        """
        if transform is not None:
            if transform not in OUTPUT_FORMATS:
                raise ValueError(f"transform must be in {OUTPUT_FORMATS}, got {transform!r}")
            self._sklearn_output_config = {"transform": transform}
        return self

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({params})"

    def __sklearn_tags__(self) -> Tags:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(three_d_array=True),
        )

    def _get_output_format(self) -> str:
        if self._sklearn_output_config:
            return self._sklearn_output_config["transform"]
        config = sys.modules.get("sklearn._config")
        return str(config.get_config()["transform_output"]) if config else "default"


def create_frame(output_format: str, matrix: Array, names: Array, source: object) -> Array:
    """Return a pandas or polars frame, with the index of `source` if that is a pandas frame too."""
    import narwhals as nw

    backend = cast("Literal['pandas', 'polars']", output_format)
    frame = nw.from_numpy(matrix, names.tolist(), backend=backend).to_native()
    if isinstance(source, type(frame)) and hasattr(frame, "index"):
        frame.index = source.index
    return frame  # type: ignore[no-any-return]
