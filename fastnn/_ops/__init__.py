"""The public functions over the kernels, each with its argument validation.

The reference implementation shares the validation, so these modules import without a build.
"""
