/* What every unit test includes. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* cmocka's macro of this name would hide ours. Tests use assertions instead. */
#undef fail
#undef fail_msg

#include "base/error.h"

/* A repeatable number in [0, bound). */
static inline uint64_t random_below(uint64_t *state, uint64_t bound)
{
    uint64_t x = *state += 0x9e3779b97f4a7c15;

    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return (x ^ (x >> 31)) % bound;
}

/* A fixture: the test's thread is the only reactor, and bdevs can be made. */
int bdevs_setup(void **state);
int bdevs_teardown(void **state);
/* That reactor's clock, in ticks. */
extern uint64_t fake_now;
