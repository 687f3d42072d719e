/* Detects the supported instruction sets and the cache sizes. */
#include <stddef.h>

#if defined(__x86_64__)
#include <cpuid.h>

/* __builtin_cpu_supports needs a support library that not every platform's toolchain links. */
typedef struct { unsigned eax, ebx, ecx, edx; } CpuidLeaf;

static inline CpuidLeaf read_cpuid(unsigned number, unsigned subleaf) {
    CpuidLeaf leaf = {0};
    __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static inline int has_all_bits(unsigned bits, unsigned required) { return (bits & required) == required; }

/* The registers that the operating system saves on a context switch. Needs OSXSAVE. */
enum { AVX_STATE = 0x06, AVX512_STATE = 0xE0 };
static inline unsigned get_saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

#ifdef __APPLE__
#include <stdio.h>
#include <sys/sysctl.h>
#include <sys/utsname.h>
/* macOS enables the state on a thread's first use. Before Darwin 21.3, signals corrupted the masks. */
static inline int is_avx512_enabled(void) {
    int enabled = 0, major, minor;
    size_t size = sizeof enabled;
    struct utsname kernel;
    if (uname(&kernel) || sscanf(kernel.release, "%d.%d", &major, &minor) != 2) return 0;
    sysctlbyname("hw.optional.avx512f", &enabled, &size, NULL, 0);
    return enabled && major * 100 + minor >= 2103;
}
#else
static inline int is_avx512_enabled(void) { return has_all_bits(get_saved_registers(), AVX512_STATE); }
#endif

static inline int supports_avx2(void) {
    return has_all_bits(read_cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA)
        && has_all_bits(read_cpuid(7, 0).ebx, bit_AVX2 | bit_BMI) && has_all_bits(get_saved_registers(), AVX_STATE);
}

static inline int supports_avx512(void) {
    unsigned required = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return supports_avx2() && has_all_bits(read_cpuid(7, 0).ebx, required) && is_avx512_enabled();
}
#endif

/* Instruction sets that both the CPU and the operating system support, best first. */
static inline const char *get_supported_targets(void) {
#if defined(__x86_64__)
    return supports_avx512() ? "avx512 avx2 portable" : supports_avx2() ? "avx2 portable" : "portable";
#elif defined(__aarch64__)
    return "neon portable";
#else
    return "portable";
#endif
}

/* The size of the level 1 or 2 data cache, or 0 if it is unknown. */
#if defined(__x86_64__)
static inline size_t get_data_cache_bytes(int level) {
    enum { INSTRUCTION_CACHE = 2 };
    const unsigned leaf_numbers[2] = {4, 0x8000001D}; /* Intel's and AMD's, in the same format */
    for (int vendor = 0; vendor < 2; vendor++) {
        for (unsigned subleaf = 0; subleaf < 8; subleaf++) {
            CpuidLeaf leaf = read_cpuid(leaf_numbers[vendor], subleaf);
            unsigned type = leaf.eax & 31;
            if (type == 0) break;
            if (type == INSTRUCTION_CACHE || (int)(leaf.eax >> 5 & 7) != level) continue;
            size_t ways = (leaf.ebx >> 22) + 1, partitions = (leaf.ebx >> 12 & 1023) + 1;
            return ways * partitions * ((leaf.ebx & 4095) + 1) * ((size_t)leaf.ecx + 1);
        }
    }
    return 0;
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>
static inline size_t get_data_cache_bytes(int level) {
    size_t bytes = 0, size = sizeof bytes;
    sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &size, NULL, 0);
    return bytes;
}
#else
#include <stdio.h>
static inline size_t get_data_cache_bytes(int level) {
    size_t kibibytes = 0;
    FILE *file = fopen(level == 1 ? "/sys/devices/system/cpu/cpu0/cache/index0/size"
                                  : "/sys/devices/system/cpu/cpu0/cache/index2/size", "r");
    if (file == NULL) return 0;
    if (fscanf(file, "%zuK", &kibibytes) != 1) kibibytes = 0;
    fclose(file);
    return kibibytes * 1024;
}
#endif
