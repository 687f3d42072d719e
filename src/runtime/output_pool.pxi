# The pool of output buffers, for NumPy arrays and for blocks of other allocators.
#
# malloc returns large blocks to the system, and faulting them in again can take longer than the
# kernel that fills them. The pool therefore keeps a reference to each recent block, and reuses a
# block once no other reference exists.
#
# Huge blocks have a list of their own, and are marked MADV_FREE between uses: the system reclaims
# their pages only under memory pressure.

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX

from weakref import finalize

from runtime.interface cimport CACHE_LINE
# requires: runtime/memory.pxi

cdef enum:
    MIN_POOLED_BYTES = 16 * 1024
    MIN_STAGGERED_BYTES = 64 * 1024
    PAGE_BYTES = 4096
    MAX_POOL_BYTES = 256 * 1024 * 1024
    MAX_POOL_BLOCKS = 64
    MAX_HUGE_BYTES = 512 * 1024 * 1024      # of all idle huge blocks


@cython.final
@cython.no_gc
cdef class PoolEntry:
    cdef object block
    cdef object allocator       # None for a uint8 array
    cdef Py_ssize_t size


cdef list pool_entries = []     # the most recently used last
cdef list idle_huge_blocks = []


cdef cnp.ndarray allocate_block(cnp.npy_intp size):
    try:
        return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    except MemoryError:
        release_memory()
        return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)


cdef inline bint is_suitable_size(Py_ssize_t block_size, Py_ssize_t size) noexcept:
    return size <= block_size <= size + size // 8


cdef inline bint is_unreferenced(PoolEntry entry) noexcept:
    return _Py_REFCNT(<PyObject*>entry.block) == 1


cdef object find_free_block(Py_ssize_t size, object allocator):
    """Returns an unused block and marks it as the most recently used, or returns None."""
    cdef Py_ssize_t index = len(pool_entries)
    cdef PoolEntry entry
    while index > 0:
        index -= 1
        entry = <PoolEntry>pool_entries[index]
        if entry.allocator is not allocator or not is_suitable_size(entry.size, size):
            continue
        if not is_unreferenced(entry) or (allocator is not None and entry.size != size):
            continue
        # This reference reserves the block, as `is_reusable` may let another thread change the pool.
        block = entry.block
        if allocator is None or allocator.is_reusable(block):
            if index < len(pool_entries) and pool_entries[index] is entry:
                del pool_entries[index]
                pool_entries.append(entry)
            return block
        index = min(index, len(pool_entries))
    return None


cdef int evict_blocks(Py_ssize_t incoming_size) except -1:
    """Drops the least recently used blocks until one more of `incoming_size` bytes fits."""
    cdef Py_ssize_t total_size = incoming_size
    for entry in pool_entries:
        total_size += (<PoolEntry>entry).size
    entry = None
    while pool_entries and (
        total_size > MAX_POOL_BYTES + MAX_POOL_BLOCKS * PAGE_BYTES or len(pool_entries) >= MAX_POOL_BLOCKS
    ):
        total_size -= (<PoolEntry>pool_entries.pop(0)).size
    return 0


cpdef object acquire_block(Py_ssize_t size, object allocator):
    """Returns a block of `size` bytes that is not in use.

    `allocator.allocate(size)` creates a block. `allocator.is_reusable(block)` is called for a block
    without Python references, and must check the allocator's own references and the block's size.
    """
    block = find_free_block(size, allocator)
    if block is not None:
        return block
    if size > MAX_POOL_BYTES:
        return allocator.allocate(size)
    evict_blocks(size)
    cdef PoolEntry entry = PoolEntry.__new__(PoolEntry)
    block = allocate_block(size) if allocator is None else allocator.allocate(size)
    entry.block, entry.allocator, entry.size = block, allocator, size
    pool_entries.append(entry)
    return block


def release_huge_block(cnp.ndarray block):
    cdef char* start = cnp.PyArray_BYTES(block)
    cdef size_t offset = -<size_t>start % HUGE_PAGE, size = cnp.PyArray_DIM(block, 0) - offset
    if advise_free_pages(start + offset, size - size % HUGE_PAGE):
        idle_huge_blocks.append(block)
        while sum([len(idle) - PAGE_BYTES for idle in idle_huge_blocks]) > MAX_HUGE_BYTES:
            del idle_huge_blocks[:1]


cdef cnp.ndarray acquire_huge_block(cnp.npy_intp size):
    cdef Py_ssize_t index
    if size > MAX_HUGE_BYTES + PAGE_BYTES:
        return allocate_block(size)
    for index in range(len(idle_huge_blocks) - 1, -1, -1):
        if is_suitable_size(len(idle_huge_blocks[index]), size):
            block = idle_huge_blocks.pop(index)
            break
    else:
        block = allocate_block(size)
    # Without the memoryview, NumPy would base views on `block`, and `owner` would be finalized early.
    owner = cnp.PyArray_FROM_O(memoryview(block))
    finalize(owner, release_huge_block, block).atexit = False
    return owner


cdef inline char* get_staggered_start(char* block) noexcept:
    """Returns an address in the block's first PAGE_BYTES, at one of seven page offsets that its hash picks.

    malloc starts all large blocks at the same page offset. A kernel's loads would then falsely depend on its
    stores (4K aliasing), and its arrays would compete for the same cache sets.
    """
    cdef size_t page_offset = (1 + (<uint64_t><size_t>block * 0x9E3779B97F4A7C15ULL >> 40) % 7) * 512
    return block + (page_offset - <size_t>block) % PAGE_BYTES


def empty(tuple shape, cnp.dtype dtype):
    """Like `numpy.empty`. A large array is a cache-line-aligned view of a pooled block."""
    cdef cnp.npy_intp dims[64]
    cdef int axis, ndim = len(shape)
    cdef double size = dtype.itemsize
    for axis in range(ndim):
        dims[axis] = shape[axis]
        size *= dims[axis]
    if not MIN_POOLED_BYTES <= size <= PY_SSIZE_T_MAX // 2:
        return cnp.PyArray_EMPTY(ndim, dims, dtype.type_num, False)
    cdef bint is_staggered = size >= MIN_STAGGERED_BYTES
    cdef cnp.npy_intp block_size = <cnp.npy_intp>size + (<int>PAGE_BYTES if is_staggered else <int>CACHE_LINE)
    cdef cnp.ndarray block = (
        acquire_block(block_size, None) if size <= MAX_POOL_BYTES // 2 else acquire_huge_block(block_size)
    )
    cdef char* start = cnp.PyArray_BYTES(block)
    start = get_staggered_start(start) if is_staggered else start + -<size_t>start % CACHE_LINE
    array = cnp.PyArray_SimpleNewFromData(ndim, dims, dtype.type_num, start)
    cnp.set_array_base(array, block)
    return array


def wrap_address(size_t address, size_t size, tuple shape, cnp.dtype dtype, owner):
    """Returns a C-contiguous array over the `size` bytes at `address`, which keeps `owner` alive."""
    cdef cnp.npy_intp dims[64]
    cdef int axis, ndim = min(len(shape), 64)
    for axis in range(ndim):
        dims[axis] = shape[axis]
    array = cnp.PyArray_SimpleNewFromData(ndim, dims, dtype.type_num, <void*>address)
    if address == 0 or <size_t>cnp.PyArray_NBYTES(array) != size:
        raise ValueError(f"expected {dtype} of shape {shape}, got {size if address else 0} bytes")
    cnp.set_array_base(array, owner)
    return array


def release_memory():
    pool_entries.clear()
    idle_huge_blocks.clear()
