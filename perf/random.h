/* Fast seeded random numbers. A state belongs to one thread. */
#pragma once

#include <stdint.h>

/* The wyrand generator: one addition and one multiplication. Any state is a good seed. */
static inline uint64_t random_next(uint64_t *state)
{
    *state += 0xa0761d6478bd642fULL;
    __uint128_t product = (__uint128_t)*state * (*state ^ 0xe7037ed1a0b428dbULL);
    return (uint64_t)(product >> 64) ^ (uint64_t)product;
}

/* Maps a random number to [0, limit), by its high bits and with no division. */
static inline uint64_t random_below(uint64_t random, uint64_t limit)
{
    return (uint64_t)(((__uint128_t)random * limit) >> 64);
}
