/* Small things that every part uses. Any thread may use this. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>
#include <sys/queue.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Ringway reads rings and stored formats in place, which needs a little-endian host"
#endif

/* The Makefile defines RINGWAY_VERSION, from python/pyproject.toml. */

#define KIB 1024ULL
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
#define CACHE_LINE 64

#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))
#define CACHE_ALIGNED __attribute__((aligned(CACHE_LINE)))
#define PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))
#define BIT(n) (1ULL << (n))
#undef container_of /* DPDK has one too */
#define container_of(pointer, type, member) ((type *)((char *)(pointer) - (offsetof(type, member))))

/* Those of <sys/param.h> evaluate one argument twice, and another thread may change it between. */
#undef MIN
#undef MAX
#define MIN(a, b) CHOOSE(a, <, b, __COUNTER__)
#define MAX(a, b) CHOOSE(a, >, b, __COUNTER__)
#define CHOOSE(a, order, b, n) CHOOSE_NAMED(a, order, b, n)
#define CHOOSE_NAMED(a, order, b, n)                                                               \
    ({                                                                                             \
        __typeof__(true ? (a) : (b)) first_##n = (a), second_##n = (b);                            \
        first_##n order second_##n ? first_##n : second_##n;                                       \
    })

/* For our own invariants, in release builds too. Never for input. */
#define ASSERT(x) (likely(x) ? (void)0 : assert_failed(#x, __FILE__, __LINE__))
_Noreturn void assert_failed(const char *expression, const char *file, int line);

/* One access, which the compiler neither repeats nor drops, with no ordering. */
#define load_relaxed(p) __atomic_load_n(p, __ATOMIC_RELAXED)
#define store_relaxed(p, v) __atomic_store_n(p, v, __ATOMIC_RELAXED)
#define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define store_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
#define compiler_barrier() __asm__ volatile("" ::: "memory")
/* Orders earlier stores before later loads. */
#define full_barrier() __atomic_thread_fence(__ATOMIC_SEQ_CST)
/* For a counter that one thread writes and others read. */
#define counter_add(p, n) store_relaxed(p, *(p) + (n))

static inline void prefetch_read(const void *address)
{
    __builtin_prefetch(address, 0, 3);
}

/* Asks for the line in the state that a store needs, which saves a second trip between cores. */
static inline void prefetch_write(const void *address)
{
#ifdef __x86_64__
    /* The compiler emits this only with -mprfchw. CPUs that lack it treat it as a no-op. */
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1, 3);
#endif
}

static inline bool is_all_zeros(const void *data, size_t bytes)
{
    return !bytes ||
           (!*(const char *)data && !__builtin_memcmp(data, (const char *)data + 1, bytes - 1));
}

static inline bool is_power_of_two(uint64_t n)
{
    return n && !(n & (n - 1));
}

/* `alignment` is a power of two. */
static inline uint64_t align_down(uint64_t n, uint64_t alignment)
{
    return n & ~(alignment - 1);
}

static inline uint64_t align_up(uint64_t n, uint64_t alignment)
{
    return align_down(n + alignment - 1, alignment);
}

/* Returns whether [offset, offset + length) lies in [0, size). Cannot overflow. */
static inline bool range_fits(uint64_t offset, uint64_t length, uint64_t size)
{
    return offset <= size && length <= size - offset;
}

/*
 * Returns zeroed, cache-aligned memory for a small object, to be passed to free(). It aborts if
 * there is none.
 */
void *must_alloc(size_t bytes) __attribute__((returns_nonnull, malloc));
char *must_strdup(const char *text) __attribute__((returns_nonnull));

/* Returns zeroed pages that cost nothing until they are touched, or NULL when there are none. */
void *pages_alloc(size_t bytes);
void pages_free(void *pages, size_t bytes);
/*
 * Does the same for one of many objects that reactors read. Each starts at another place in its
 * page, or the same field of all would compete for one set of the cache.
 */
void *staggered_alloc(size_t bytes);
void staggered_free(void *object, size_t bytes);

/* Closes *fd unless it is negative, and sets it to -1. */
void close_fd(int *fd);

/* Reads the first line of a small file, such as one in sysfs, without its newline. */
int read_line(const char *path, char *line, size_t size);
