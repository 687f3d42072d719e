# What a forward call keeps for its backward call. fastnn/_native/runtime.pyi documents the attributes.

# requires: runtime/fingerprint.pxi


cdef class Cache:
    """Refers to the arrays that backward reads, and detects changes to them by sampling."""

    cdef readonly object name, state, gradient_kind, scale
    cdef readonly tuple inputs, shape
    cdef readonly cnp.ndarray source
    cdef uint64_t fingerprint
    cdef uint64_t signs

    def __init__(self, name, tuple inputs, state, cnp.ndarray y not None, activation, tuple post_ops):
        self.name, self.inputs, self.state, self.scale = name, inputs, state, post_ops[3]
        self.shape = (<object>y).shape
        self.source, self.gradient_kind = post_ops[6], "saved"
        if self.source is None:
            self.gradient_kind = activation
            if activation != "identity":
                self.source = y
            if activation == "relu":
                self.signs = sample_signs(y, False)
        self.fingerprint = self.compute_fingerprint()

    def __repr__(self):
        return f"<cache of {self.name}>"

    cdef uint64_t compute_fingerprint(self) except? 0:
        cdef uint64_t state = 0
        for array in self.inputs:
            if array is not None:
                state = hash_array(state, array)
        if self.source is None or self.gradient_kind == "saved":
            return state
        # ReLU's gradient reads only the output's signs, which `accepts_gradient` checks.
        if self.gradient_kind == "relu":
            return hash_layout(state, self.source)
        return hash_array(state, self.source)

    def is_valid_for(self, name):
        """Whether the function `name` made this cache, and its arrays are unchanged."""
        return name == self.name and self.compute_fingerprint() == self.fingerprint

    def accepts_gradient(self, dy):
        """Whether `dy` is an array of the output's shape, for which a ReLU's output is still valid."""
        cdef int axis, ndim = len(self.shape)
        if not cnp.PyArray_CheckExact(dy) or cnp.PyArray_NDIM(dy) != ndim:
            return False
        for axis in range(ndim):
            if cnp.PyArray_DIM(dy, axis) != <cnp.npy_intp>self.shape[axis]:
                return False
        if self.gradient_kind != "relu":
            return True
        # A sign may change where dy is 0, so dropout may overwrite a ReLU's output.
        cdef uint64_t changed = sample_signs(self.source, False) ^ self.signs
        if not changed:
            return True
        if not (cnp.PyArray_ISBEHAVED_RO(dy) and is_float_array(dy)):
            return False
        order = "C" if cnp.PyArray_IS_C_CONTIGUOUS(self.source) else "F"
        return not changed & sample_signs(dy.ravel(order), True)
