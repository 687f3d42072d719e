# Access to NumPy arrays and to workspaces, for the `def` functions. All of it needs the GIL.

from cpython.pycapsule cimport PyCapsule_GetPointer

from fastnn._native.runtime import empty, interface

from runtime.interface cimport RuntimeApi, Workspace
from simd.vector cimport real

cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyArrayObject:
        pass
    void* PyArray_DATA(PyArrayObject* array)
    Py_ssize_t PyArray_DIM(PyArrayObject* array, int axis)
    bint PyArray_IS_C_CONTIGUOUS(PyArrayObject* array)
    int PyArray_NDIM(PyArrayObject* array)

cdef RuntimeApi runtime_api = (<RuntimeApi*>PyCapsule_GetPointer(interface, "fastnn.runtime"))[0]


cdef inline Workspace* acquire_workspace(size_t shared_bytes) except NULL:
    return runtime_api.acquire_workspace(shared_bytes)


cdef inline void release_workspace(Workspace* workspace) noexcept:
    runtime_api.release_workspace(workspace)


cdef inline void* get_array_address(object array) noexcept:
    return NULL if array is None else PyArray_DATA(<PyArrayObject*>array)


cdef inline real* get_data_pointer(object array) noexcept:
    return <real*>get_array_address(array)


cdef inline Py_ssize_t get_dimension(object array, int axis) noexcept:
    return PyArray_DIM(<PyArrayObject*>array, axis)


cdef Py_ssize_t get_trailing_size(object array, int first_axis) noexcept:
    cdef Py_ssize_t size = 1
    cdef int axis
    for axis in range(first_axis, PyArray_NDIM(<PyArrayObject*>array)):
        size *= get_dimension(array, axis)
    return size
