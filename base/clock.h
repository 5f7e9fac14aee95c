/* A monotonic clock that is cheap to read. Any thread may use it after clock_init(). */
#pragma once

#include <time.h>

#include "base/util.h"

#define NS_PER_US 1000ULL
#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL

extern bool clock_uses_tsc;
extern uint64_t clock_hz; /* ticks a second */

/* Chooses the source and measures its rate, which takes 10 ms. Without it, a tick is 1 ns. */
void clock_init(void);

static inline uint64_t clock_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline uint64_t clock_ticks(void)
{
#ifdef __x86_64__
    if (likely(clock_uses_tsc))
        return __builtin_ia32_rdtsc();
#endif
    return clock_ns();
}

static inline uint64_t ticks_from_ns(uint64_t ns)
{
    return (unsigned __int128)ns * clock_hz / NS_PER_S;
}

static inline uint64_t ticks_to_ns(uint64_t ticks)
{
    return (unsigned __int128)ticks * NS_PER_S / clock_hz;
}

static inline struct timespec timespec_from_ns(uint64_t ns)
{
    return (struct timespec){.tv_sec = ns / NS_PER_S, .tv_nsec = ns % NS_PER_S};
}
