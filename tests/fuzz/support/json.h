/* Most changes to bytes leave no JSON at all. These change its values, half of the time. */
#pragma once

#include "tests/fuzz/support/fuzz.h"

size_t mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

#define FUZZ_AS_JSON                                                                               \
    size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)     \
    {                                                                                              \
        return mutate_json(data, size, max_size, seed);                                            \
    }
