#include "perf/verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "perf/options.h"
#include "perf/random.h"

#define SECTOR_WORDS (SECTOR_BYTES / sizeof(uint64_t))
#define MAX_BLOCKS (1ULL << 30)
#define BUSY 0x80000000U
#define GENERATION_MASK (BUSY - 1)
#define POISON 0xdb
#define POISON_WORD (0x0101010101010101ULL * POISON)

struct verifier {
    uint64_t first_offset;
    uint64_t blocks;
    uint32_t block_bytes;
    uint32_t id; /* tells this data from that of other disks and of earlier runs */
    bool writes;
    uint32_t *states;  /* for each block: BUSY, and its generation, 0 if never written */
    uint32_t *written; /* the blocks whose first write has completed */
    uint64_t written_count;
};

int verifier_create(struct verifier **verifier, uint64_t first_offset, uint64_t blocks,
                    uint32_t block_bytes, bool writes, struct error *error)
{
    uint32_t id;

    if (blocks > MAX_BLOCKS)
        return fail(error, -E2BIG,
                    "--verify covers at most %llu blocks a queue: lower --size, or raise "
                    "--block-size",
                    MAX_BLOCKS);
    if (getrandom(&id, sizeof(id), 0) < 0)
        return fail(error, last_errno(), "getrandom: %s", strerror(errno));

    struct verifier *new = malloc(sizeof(*new));
    if (!new)
        return fail(error, -ENOMEM, "no memory for --verify");
    *new = (struct verifier){first_offset, blocks, block_bytes, id, writes};
    new->states = calloc(blocks, sizeof(*new->states));
    new->written = calloc(blocks, sizeof(*new->written));
    if (!new->states || !new->written) {
        verifier_destroy(new);
        return fail(error, -ENOMEM, "no memory to verify %" PRIu64 " blocks: lower --size", blocks);
    }
    *verifier = new;
    return 0;
}

void verifier_destroy(struct verifier *verifier)
{
    if (!verifier)
        return;
    free(verifier->states);
    free(verifier->written);
    free(verifier);
}

static void make_sector(uint64_t words[SECTOR_WORDS], uint64_t offset, uint64_t tag)
{
    uint64_t state = tag;

    state = random_next(&state) ^ offset;
    uint64_t word = random_next(&state);
    uint64_t step = random_next(&state) | 1;
    words[0] = offset;
    words[1] = tag;
    for (unsigned i = 2; i < SECTOR_WORDS; i++, word += step)
        words[i] = word;
}

static uint64_t block_tag(const struct verifier *verifier, uint64_t block)
{
    return (uint64_t)verifier->id << 32 | (verifier->states[block] & GENERATION_MASK);
}

static bool find_written_block(const struct verifier *verifier, uint64_t random, uint64_t *block)
{
    uint64_t index = random_below(random, verifier->written_count);

    for (uint64_t tries = 0; tries < verifier->written_count; tries++) {
        if (!(verifier->states[verifier->written[index]] & BUSY)) {
            *block = verifier->written[index];
            return true;
        }
        index = index + 1 == verifier->written_count ? 0 : index + 1;
    }
    return false;
}

static void stamp_block(struct verifier *verifier, const struct io *io, uint64_t block)
{
    uint32_t *state = &verifier->states[block];
    uint64_t words[SECTOR_WORDS];

    /* Generation 1 marks a block's first write, so a wrap skips it. */
    *state = *state == GENERATION_MASK ? 2 : *state + 1;
    for (uint32_t done = 0; done < verifier->block_bytes; done += SECTOR_BYTES) {
        make_sector(words, io->offset + done, block_tag(verifier, block));
        memcpy((char *)io->buffer + done, words, SECTOR_BYTES);
    }
}

void verifier_begin(struct verifier *verifier, struct io *io, uint64_t random)
{
    uint64_t block = (io->offset - verifier->first_offset) / verifier->block_bytes;

    while (verifier->states[block] & BUSY)
        block = block + 1 == verifier->blocks ? 0 : block + 1;
    if (io->kind == IO_READ && verifier->writes && !verifier->states[block] &&
        !find_written_block(verifier, random, &block))
        io->kind = IO_WRITE;
    io->offset = verifier->first_offset + block * verifier->block_bytes;
    /* The buffer may still hold this very block: a read that moves nothing must not pass. */
    if (io->kind == IO_READ)
        memset(io->buffer, POISON, verifier->block_bytes);
    else
        stamp_block(verifier, io, block);
    verifier->states[block] |= BUSY;
}

static int explain_mismatch(const uint64_t found[SECTOR_WORDS],
                            const uint64_t expected[SECTOR_WORDS], struct error *error)
{
    uint64_t intact[SECTOR_WORDS];
    char why[128];
    unsigned byte = 0;

    make_sector(intact, found[0], found[1]);
    while (((const char *)found)[byte] == ((const char *)expected)[byte])
        byte++;
    if (found[0] == POISON_WORD && found[1] == POISON_WORD)
        snprintf(why, sizeof(why), "the read left the buffer untouched");
    else if (!found[0] && !found[1])
        snprintf(why, sizeof(why), "the sector starts with zeros, not with a stamp");
    else if (memcmp(found, intact, SECTOR_BYTES) != 0)
        snprintf(why, sizeof(why), "the sector is damaged from its byte %u on", byte);
    else if (found[0] != expected[0])
        snprintf(why, sizeof(why), "the sector holds the data of offset %" PRIu64, found[0]);
    else if (found[1] >> 32 != expected[1] >> 32)
        snprintf(why, sizeof(why), "the sector holds the data of another disk or run");
    else
        snprintf(why, sizeof(why), "the sector holds generation %u, not %u", (uint32_t)found[1],
                 (uint32_t)expected[1]);
    return fail(error, -EILSEQ, "data mismatch at offset %" PRIu64 ": %s", expected[0], why);
}

static int check_block(const struct verifier *verifier, const struct io *io, uint64_t block,
                       struct error *error)
{
    uint64_t found[SECTOR_WORDS], expected[SECTOR_WORDS];

    for (uint32_t done = 0; done < verifier->block_bytes; done += SECTOR_BYTES) {
        memcpy(found, (const char *)io->buffer + done, SECTOR_BYTES);
        make_sector(expected, io->offset + done,
                    verifier->writes ? block_tag(verifier, block) : found[1]);
        if (memcmp(found, expected, SECTOR_BYTES) != 0)
            return explain_mismatch(found, expected, error);
    }
    return 0;
}

int verifier_end(struct verifier *verifier, const struct io *io, struct error *error)
{
    uint64_t block = (io->offset - verifier->first_offset) / verifier->block_bytes;

    verifier->states[block] &= ~BUSY;
    if (io->kind == IO_READ)
        return check_block(verifier, io, block, error);
    if (verifier->states[block] == 1)
        verifier->written[verifier->written_count++] = block;
    return 0;
}

uint64_t verifier_written_count(const struct verifier *verifier)
{
    return verifier->written_count;
}

uint64_t verifier_written_offset(const struct verifier *verifier, uint64_t index)
{
    return verifier->first_offset + (uint64_t)verifier->written[index] * verifier->block_bytes;
}
