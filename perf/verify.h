/*
 * Data verification over one range of a disk. A verifier belongs to one thread.
 *
 * Each 512-byte sector that is written holds its offset, a tag (the verifier's random id and the
 * block's generation) and a body derived from both. No two requests in flight share a block, so
 * the content of a block is always known.
 */
#pragma once

#include "base/error.h"
#include "perf/io.h"

struct verifier;

/*
 * `blocks` must be at least the number of requests in flight. Without `writes` the verifier
 * expects the stamps of an earlier run, and accepts any tag.
 */
int verifier_create(struct verifier **verifier, uint64_t first_offset, uint64_t blocks,
                    uint32_t block_bytes, bool writes, struct error *error);
void verifier_destroy(struct verifier *verifier);

/*
 * Takes a read or write before it is submitted, and fills its buffer. It moves the request off a
 * busy block, and moves a read to a block that was written; with none free, the read becomes a
 * write.
 */
void verifier_begin(struct verifier *verifier, struct io *io, uint64_t random);

/* Takes a read or write that succeeded. Returns -EILSEQ if it read wrong data. */
int verifier_end(struct verifier *verifier, const struct io *io, struct error *error);

/* The blocks written so far, each once. */
uint64_t verifier_written_count(const struct verifier *verifier);
uint64_t verifier_written_offset(const struct verifier *verifier, uint64_t index);
