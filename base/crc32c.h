/* CRC-32C (Castagnoli), as in iSCSI and ext4. Any thread may use this. */
#pragma once

#include "base/util.h"

/* `crc` is 0, or the result for the bytes that come before. "123456789" gives 0xe3069283. */
uint32_t crc32c(uint32_t crc, const void *data, size_t bytes);
/* Computes the same without the CPU's instruction. */
uint32_t crc32c_portable(uint32_t crc, const void *data, size_t bytes);
/*
 * For data that ends in its checksum, which is wrong. If a change of exactly one of its bytes would
 * make it right, makes that change and returns true. Worse damage passes for that by a chance of
 * about `bytes` in 2^24.
 */
bool crc32c_correct_byte(void *data, size_t bytes);
