/* What the runtime needs from the compiler and the operating system. */
#include <stdint.h>

#define atomic_read(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define atomic_add(p, n) __atomic_fetch_add(p, n, __ATOMIC_SEQ_CST)
#define atomic_swap(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)
#define atomic_compare_swap(p, expected, value) __sync_bool_compare_and_swap(p, expected, value)
#define atomic_release(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)

#ifdef _OPENMP
#include <omp.h>
#define OPENMP_VERSION _OPENMP
#else
#define OPENMP_VERSION 0
#define omp_get_max_threads() INT32_MAX
#endif

/* threadpoolctl identifies a library by an exported symbol. */
Py_EXPORTED_SYMBOL int fastnn_runtime_marker = 0;

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
static inline void yield_thread(void) { SwitchToThread(); }
static inline int64_t get_time_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (int64_t)(ticks.QuadPart * (1e9 / rate.QuadPart));
}
#else
#include <sched.h>
#include <time.h>
static inline void yield_thread(void) { sched_yield(); }
static inline int64_t get_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}
#endif

#ifdef __linux__
#include <sys/mman.h>
static inline void advise_huge_pages(void *start, size_t size) { madvise(start, size, MADV_HUGEPAGE); }

typedef cpu_set_t CpuSet;
static inline void add_cpu(CpuSet *cpus, int cpu) { CPU_SET(cpu, cpus); }
static inline void set_thread_affinity(const CpuSet *cpus) {
    if (CPU_COUNT(cpus)) sched_setaffinity(0, sizeof *cpus, cpus);
}
#else
typedef struct { char unused; } CpuSet;
static inline void add_cpu(CpuSet *cpus, int cpu) {}
static inline void set_thread_affinity(const CpuSet *cpus) {}
static inline void advise_huge_pages(void *start, size_t size) {}
#endif

#ifndef _WIN32
#include <sys/mman.h>
#endif
#ifdef MADV_FREE
static inline int advise_free_pages(void *start, size_t size) { return madvise(start, size, MADV_FREE) == 0; }
#else
static inline int advise_free_pages(void *start, size_t size) { return 0; }
#endif

/* The floating-point mode is the rounding direction and the treatment of denormals. */
#if defined(__x86_64__)
#include <xmmintrin.h>
static inline void spin_hint(void) { _mm_pause(); }
static inline uint64_t get_float_mode(void) { return _mm_getcsr() & ~0x3Fu; }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
static inline void spin_hint(void) { __asm__ volatile("isb"); }
static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#include <fenv.h>
static inline void spin_hint(void) {}
static inline uint64_t get_float_mode(void) { return fegetround(); }
static inline void set_float_mode(uint64_t mode) { fesetround((int)mode); }
#endif
