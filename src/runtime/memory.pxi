# Aligned memory from malloc, whose original address is stored just below the aligned block.

cdef enum:
    HUGE_PAGE = 2 * 1024 * 1024


cdef void* allocate_aligned(size_t size, size_t alignment) noexcept nogil:
    cdef char* block = <char*>malloc(size + alignment)
    if block == NULL:
        return NULL
    cdef void** aligned = <void**>(block + alignment - <size_t>block % alignment)
    (aligned - 1)[0] = block
    return aligned


cdef void* allocate_scratch(size_t size) noexcept nogil:
    """Requests huge pages, because scattered small pages cause conflict misses in L2."""
    size += -size % HUGE_PAGE
    cdef void* scratch = allocate_aligned(size, HUGE_PAGE)
    if scratch != NULL:
        advise_huge_pages(scratch, size)
    return scratch


cdef void free_aligned(void* aligned) noexcept nogil:
    if aligned != NULL:
        free((<void**>aligned - 1)[0])
