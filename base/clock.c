#include "base/clock.h"

#include <string.h>

#define CALIBRATION_NS (10 * NS_PER_MS)

bool clock_uses_tsc;
uint64_t clock_hz = NS_PER_S;

#ifdef __x86_64__
struct sample {
    uint64_t ns, tsc;
};

/* Reads both clocks at one instant. The tightest of several tries leaves out preemptions. */
static struct sample take_sample(void)
{
    struct sample best = {0};
    uint64_t best_width = UINT64_MAX;

    for (int i = 0; i < 16; i++) {
        uint64_t before = __builtin_ia32_rdtsc();
        uint64_t ns = clock_ns();
        uint64_t width = __builtin_ia32_rdtsc() - before;

        if (width < best_width) {
            best_width = width;
            best = (struct sample){ns, before + width / 2};
        }
    }
    return best;
}

/* The kernel offers the TSC as a clock only while it is steady and the same on every core. */
static bool tsc_is_trusted(void)
{
    char sources[256];

    if (read_line("/sys/devices/system/clocksource/clocksource0/available_clocksource", sources,
                  sizeof(sources)) < 0)
        return false;
    return strncmp(sources, "tsc ", 4) == 0 || strstr(sources, " tsc ");
}

void clock_init(void)
{
    if (clock_uses_tsc || !tsc_is_trusted())
        return;

    struct timespec pause = timespec_from_ns(CALIBRATION_NS);
    struct sample first = take_sample();
    while (nanosleep(&pause, &pause) < 0 && errno == EINTR)
        ;
    struct sample last = take_sample();

    clock_hz = (unsigned __int128)(last.tsc - first.tsc) * NS_PER_S / (last.ns - first.ns);
    clock_uses_tsc = true;
}
#else
void clock_init(void)
{
}
#endif
