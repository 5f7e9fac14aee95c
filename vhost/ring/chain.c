/*
 * Each descriptor is copied once, and only the copy is used. Indirect tables are served whether
 * or not the driver negotiated them, and may be longer than the ring, as Windows drivers need.
 *
 * The commonest shape, a table of three, needs no walk. For the rest, one walk is compiled twice.
 * The quick one takes a few buffers that are each in one region. Whatever gives up leaves the next
 * to start over. Only the full walk knows about an IOMMU.
 */
#include "vhost/ring/chain.h"

#include <limits.h>
#include <string.h>

#include "vhost/ring/hold.h"

#define DESCRIPTOR_BYTES 16
#define TABLE_DESCRIPTORS_MAX 8192
/* A request up to this size is not weighed. A descriptor takes as long as copying some bytes. */
#define LIGHT_BYTES (9 * KIB)
#define DESCRIPTOR_COST 128
/* Past the limit, the start and the end of the writable part are still kept, for the answer. */
#define RESERVED_SEGMENTS 16
#define SEGMENTS_MAX (REQUEST_DATA_SEGMENTS_MAX + 2 * RESERVED_SEGMENTS)

_Static_assert(SEGMENTS_MAX <= UINT8_MAX * OVERFLOW_CHUNK_SEGMENTS, "overflow_chunks is a byte");

static const char give_up[] = "", not_yet[] = "an address is lacking";
static struct iovec scratch[REACTORS_MAX][SEGMENTS_MAX];

struct walk {
    const struct guest_memory *memory; /* the queue's direct_memory */
    struct iovec *iov;
    unsigned count, out_count;
    uint64_t out_bytes, in_bytes;
    bool faulty;

    /* The full walk's. A step is one buffer, or one read of a table that is not in one piece. */
    const struct vhost_queue *queue;
    unsigned steps, descriptors;
    unsigned first_waiting_step; /* the first step that waits for an address, rather than fails */
    bool waits, asks_iommu;
    struct iotlb_miss miss;
    struct {
        uint64_t first, last;
        bool touched;
    } watched;
};

/* Cuts *bytes down to what is in one piece. NULL if there is none, and then the walk may wait. */
static void *find_piece(struct walk *walk, uint64_t address, uint64_t *bytes, bool writable)
{
    const struct queue_setup *setup = &walk->queue->setup;
    struct iotlb_miss wanted = {address, writable};
    uint64_t translated;
    void *host = NULL;
    bool unknown = setup->iotlb && !iotlb_translate(setup->iotlb, wanted, bytes, &translated);

    if (!setup->iotlb)
        host = guest_memory_piece(setup->ring.memory, address, bytes);
    else if (!unknown)
        host = guest_memory_piece_at_front_end(setup->ring.memory, translated, bytes);

    if (host) {
        walk->watched.touched |=
            address <= walk->watched.last && address + (*bytes - 1) >= walk->watched.first;
    } else if (walk->steps >= walk->first_waiting_step &&
               (unknown || reactor_self->now < setup->memory_grace_end)) {
        walk->waits = true;
        walk->asks_iommu = unknown;
        walk->miss = wanted;
    }
    return host;
}

static void add_pieces(struct walk *walk, uint64_t address, uint64_t length, bool writable)
{
    unsigned limit = writable ? SEGMENTS_MAX : SEGMENTS_MAX - RESERVED_SEGMENTS;

    walk->steps++;
    for (uint64_t piece; length && !walk->waits; address += piece, length -= piece) {
        if (walk->count == limit) {
            walk->faulty = true;
            walk->count--;
            address += length - 1;
            length = 1;
        }
        piece = length;
        void *host = find_piece(walk, address, &piece, writable);

        walk->faulty |= !host;
        walk->iov[walk->count++] = (struct iovec){host, piece};
    }
}

static bool read_descriptor(struct walk *walk, uint64_t address, char copy[DESCRIPTOR_BYTES])
{
    walk->steps++;
    for (uint64_t done = 0, length; done < DESCRIPTOR_BYTES; done += length) {
        length = DESCRIPTOR_BYTES - done;
        const void *piece = find_piece(walk, address + done, &length, false);

        if (!piece)
            return false;
        memcpy(copy + done, piece, length);
    }
    compiler_barrier(); /* later reads must be of the copy */
    return true;
}

/* These return NULL, or what is wrong. */
static ALWAYS_INLINE const char *add_buffer(struct walk *walk, struct descriptor buffer, bool quick)
{
    bool writable = buffer.flags & VRING_DESC_F_WRITE;

    if (unlikely(!writable && walk->in_bytes && buffer.length))
        return "a readable buffer follows a writable one";
    if (quick) {
        void *host = guest_memory_at(walk->memory, buffer.address, buffer.length);

        if (unlikely(!host || !buffer.length || walk->count == REQUEST_INLINE_SEGMENTS))
            return give_up;
        walk->iov[walk->count++] = (struct iovec){host, buffer.length};
    } else {
        walk->descriptors++;
        add_pieces(walk, buffer.address, buffer.length, writable);
        if (walk->waits)
            return not_yet;
    }
    if (writable) {
        walk->in_bytes += buffer.length;
    } else if (buffer.length) {
        walk->out_bytes += buffer.length;
        walk->out_count = walk->count;
    }
    return NULL;
}

/* Virtio 1.2, 2.7.5.3 and 2.8.7. `table` is NULL when it is not in one piece. */
static ALWAYS_INLINE const char *walk_table(struct walk *walk, struct descriptor pointer,
                                            const char *table, bool packed, bool quick)
{
    unsigned entries = pointer.length / DESCRIPTOR_BYTES, index = 0;

    if (unlikely(!entries || pointer.length % DESCRIPTOR_BYTES ||
                 (pointer.flags & VRING_DESC_F_NEXT) ||
                 !range_fits(pointer.address, pointer.length, UINT64_MAX)))
        return "an indirect descriptor has a bad length or a successor";

    for (unsigned steps = 1;; steps++) {
        char copy[DESCRIPTOR_BYTES];

        if (unlikely(!table) &&
            (quick || !read_descriptor(walk, pointer.address + index * DESCRIPTOR_BYTES, copy)))
            return "an indirect table is outside guest memory";
        struct descriptor buffer =
            descriptor_load(table ? table + index * DESCRIPTOR_BYTES : copy, packed);

        if (!packed && unlikely(buffer.flags & VRING_DESC_F_INDIRECT))
            return "an indirect table names another";
        const char *fault = add_buffer(walk, buffer, quick);
        if (unlikely(fault))
            return fault;
        if (packed ? steps == entries : !(buffer.flags & VRING_DESC_F_NEXT))
            return NULL;
        index = packed ? steps : buffer.next;
        if (unlikely(index >= entries || steps == entries))
            return "a chain leaves its indirect table, or loops";
        if (!quick && steps == TABLE_DESCRIPTORS_MAX)
            return "a chain has more than 8,192 descriptors";
    }
}

static ALWAYS_INLINE const char *walk_chain(struct walk *walk, const struct vhost_request *request,
                                            bool packed, bool quick)
{
    const struct ring *ring = &request->queue->ring;
    struct descriptor buffer = request->item.first;
    uint16_t index = request->item.head;

    if (likely(buffer.flags & VRING_DESC_F_INDIRECT))
        return walk_table(walk, buffer, request->table, packed, quick);

    unsigned max_steps = packed ? ring->pack.links[index].count : ring->size;
    for (unsigned steps = 1;; steps++) {
        const char *fault = add_buffer(walk, buffer, quick);

        if (unlikely(fault))
            return fault;
        if (!(buffer.flags & VRING_DESC_F_NEXT))
            return NULL;
        index = packed ? ring->pack.links[index].next : buffer.next;
        if (unlikely(index >= ring->size || steps == max_steps))
            return "a chain leaves the descriptor table, or loops";
        buffer = packed ? packed_entry_load(ring, index)
                        : descriptor_load(ring_at(ring, &ring->split.descriptors[index]), false);
        if (unlikely(buffer.flags & VRING_DESC_F_INDIRECT))
            return quick ? give_up
                         : walk_table(walk, buffer,
                                      guest_memory_at(walk->memory, buffer.address, buffer.length),
                                      packed, false);
    }
}

static ALWAYS_INLINE void adopt(struct vhost_request *request, const struct walk *walk,
                                struct iovec *iov)
{
    request->iov = iov;
    request->out_count = walk->out_count;
    request->in_count = walk->count - walk->out_count;
    request->out_bytes = walk->out_bytes;
    request->in_bytes = walk->in_bytes;
    request->faulty = walk->faulty;
    request->is_simple = walk->count == 3 && walk->out_count - 1 < 2 && !walk->faulty &&
                         walk->out_bytes + walk->in_bytes <= REQUEST_DATA_BYTES_MAX;
}

static struct iovec *take_overflow(struct vhost_request *request, unsigned segments)
{
    struct vhost_queue *queue = request->queue;
    unsigned wanted = howmany(segments, OVERFLOW_CHUNK_SEGMENTS), run = 0;

    for (unsigned chunk = 0; chunk < OVERFLOW_CHUNKS; chunk++) {
        run = queue->chunk_taken[chunk] ? 0 : run + 1;
        if (run == wanted) {
            request->overflow_first = chunk + 1 - wanted;
            request->overflow_chunks = wanted;
            memset(&queue->chunk_taken[request->overflow_first], true, wanted);
            return &queue->overflow[request->overflow_first * OVERFLOW_CHUNK_SEGMENTS];
        }
    }
    return NULL;
}

void chain_release(struct vhost_request *request)
{
    memset(&request->queue->chunk_taken[request->overflow_first], false, request->overflow_chunks);
    request->overflow_chunks = 0;
    request->queue->may_retry = true;
}

static struct walk full_walk(const struct vhost_queue *queue, unsigned first_waiting_step)
{
    return (struct walk){queue->direct_memory, scratch[reactor_self->index], .queue = queue,
                         .first_waiting_step = first_waiting_step};
}

static __attribute__((noinline)) const char *walk_fully(struct walk *walk,
                                                        const struct vhost_request *request)
{
    return walk_chain(walk, request, request->queue->ring.packed, false);
}

static __attribute__((noinline)) enum chain_result resolve_fully(struct vhost_request *request)
{
    struct vhost_queue *queue = request->queue;
    /* Addresses are sought for one request at a time: the first of those that are deferred. */
    bool is_first = !queue->deferred || queue->deferred == &request->item;
    struct walk walk = full_walk(queue, is_first ? queue->miss.refused : 0);
    const char *fault = walk_fully(&walk, request);

    vhost_queue_weigh(queue, (walk.waits ? 0 : walk.out_bytes + walk.in_bytes) +
                                 (1 + walk.descriptors) * DESCRIPTOR_COST);
    if (is_first)
        queue->lacks_address = walk.waits;
    if (walk.waits) {
        if (is_first)
            hold_for_address(queue, walk.asks_iommu ? &walk.miss : NULL, walk.steps);
        return CHAIN_LATER;
    }
    if (fault) {
        vhost_request_abandon(request, fault);
        return CHAIN_ABANDONED;
    }

    struct iovec *iov = walk.count <= REQUEST_INLINE_SEGMENTS ? request->inline_iov
                                                              : take_overflow(request, walk.count);
    if (!iov)
        return CHAIN_LATER;
    memcpy(iov, walk.iov, walk.count * sizeof(*iov));
    adopt(request, &walk, iov);
    return CHAIN_READY;
}

bool chain_touches(const struct vhost_request *request, uint64_t first, uint64_t last,
                   unsigned *steps)
{
    struct walk walk = full_walk(request->queue, UINT_MAX);

    walk.watched.first = first;
    walk.watched.last = last;
    walk_fully(&walk, request);
    *steps += walk.steps + walk.count;
    return walk.watched.touched;
}

/* The device has edited its list, so the chain is walked again. Until published, it is ours. */
void chain_log(const struct vhost_request *request)
{
    const struct vhost_queue *queue = request->queue;
    const struct guest_memory *memory = queue->setup.ring.memory;
    struct walk walk = full_walk(queue, UINT_MAX);

    walk_fully(&walk, request);
    /* Of a request past the limit, only the start and the last byte can have been written. */
    uint64_t left = REQUEST_DATA_BYTES_MAX + KIB;
    for (unsigned i = walk.out_count; i < walk.count; i++) {
        const char *start = walk.iov[i].iov_base;
        uint64_t length = walk.iov[i].iov_len, bytes = MIN(length, left);

        left -= bytes;
        dirty_log_mark(queue->setup.log, memory, start, bytes);
        if (start && bytes < length && i + 1 == walk.count)
            dirty_log_mark(queue->setup.log, memory, start + length - 1, 1);
    }
}

enum chain_result chain_resolve(struct vhost_request *request)
{
    struct walk walk = {request->queue->direct_memory, request->inline_iov};

    if (unlikely(request->queue->ring.packed ? walk_chain(&walk, request, true, true)
                                             : walk_chain(&walk, request, false, true)))
        return resolve_fully(request);
    adopt(request, &walk, request->inline_iov);
    if (unlikely(walk.out_bytes + walk.in_bytes > LIGHT_BYTES))
        vhost_queue_weigh(request->queue, walk.out_bytes + walk.in_bytes);

    unsigned answer = request->queue->answer_comes_first ? walk.out_count : walk.count;
    prefetch_write(walk.iov[MIN(answer, walk.count - 1)].iov_base);
    prefetch_read(walk.iov[0].iov_base);
    return CHAIN_READY;
}

static __attribute__((noinline)) char *locate_elsewhere(const struct guest_memory *memory,
                                                        uint64_t address, uint64_t bytes)
{
    return guest_memory_at(memory, address, bytes);
}

static ALWAYS_INLINE bool locate_in(const struct guest_region *region, uint64_t address,
                                    uint64_t bytes, char **host)
{
    uint64_t offset = address - region->guest_address;

    *host = (char *)((uintptr_t)region->host + offset);
    return likely(offset < region->size) && likely(offset + bytes <= region->size);
}

/* As guest_memory_at(), for less than 4 GiB, and with no second test of what it has found. */
static ALWAYS_INLINE bool locate(const struct guest_memory *memory, uint64_t address,
                                 uint64_t bytes, char **host)
{
    return likely(locate_in(&memory->regions[0], address, bytes, host)) ||
           likely(locate_in(&memory->regions[1], address, bytes, host)) ||
           (*host = locate_elsewhere(memory, address, bytes));
}

/* An entry of an indirect table, of either kind, at any alignment. Each field is read once. */
typedef const volatile struct __attribute__((packed)) {
    uint64_t address;
    uint32_t length;
    uint32_t link; /* split: the flags, then the next entry; packed: an id, then the flags */
} shared_entry;

/* Returns the buffer's length, or 0 if it is not in one region. */
static ALWAYS_INLINE uint64_t take_buffer(const struct guest_memory *memory, shared_entry *entry,
                                          struct iovec *iov)
{
    uint64_t address = entry->address, length = entry->length;
    char *host;

    if (unlikely(!locate(memory, address, length, &host)))
        return 0;
    *iov = (struct iovec){host, length};
    return length;
}

/* Whether an entry has only these flags, and leads to the entry `next`, or with 0 to none. */
static ALWAYS_INLINE bool links_to(uint32_t link, uint16_t flags, uint32_t next, bool packed)
{
    return packed ? link >> 16 == flags
           : next ? link == (flags | VRING_DESC_F_NEXT | next << 16)
                  : (uint16_t)link == flags;
}

/* A header, one buffer of data and an answer: what a driver makes of a small request. */
static ALWAYS_INLINE bool resolve_three(struct vhost_request *request, bool packed)
{
    const struct descriptor *pointer = &request->item.first;
    const struct guest_memory *memory = request->queue->direct_memory;
    shared_entry *table = request->table;
    struct iovec *iov = request->inline_iov;
    uint64_t first, middle, last;

    if ((pointer->flags & (VRING_DESC_F_INDIRECT | VRING_DESC_F_NEXT)) != VRING_DESC_F_INDIRECT ||
        unlikely(pointer->length != 3 * DESCRIPTOR_BYTES) || unlikely(!table) ||
        unlikely(!links_to(table[0].link, 0, 1, packed)) ||
        unlikely(!links_to(table[2].link, VRING_DESC_F_WRITE, 0, packed)) ||
        unlikely(!(first = take_buffer(memory, &table[0], &iov[0]))))
        return false;
    prefetch_read(iov[0].iov_base);
    if (unlikely(!(middle = take_buffer(memory, &table[1], &iov[1]))) ||
        unlikely(!(last = take_buffer(memory, &table[2], &iov[2]))) ||
        unlikely(first + middle + last > LIGHT_BYTES))
        return false;

    uint32_t link = table[1].link;
    if (links_to(link, VRING_DESC_F_WRITE, 2, packed)) {
        request->out_count = 1;
        request->in_count = 2;
        request->out_bytes = first;
        request->in_bytes = middle + last;
        prefetch_write(request->queue->answer_comes_first ? iov[1].iov_base : iov[2].iov_base);
    } else if (likely(links_to(link, 0, 2, packed))) {
        request->out_count = 2;
        request->in_count = 1;
        request->out_bytes = first + middle;
        request->in_bytes = last;
        prefetch_write(iov[2].iov_base);
    } else {
        return false;
    }
    request->iov = iov;
    request->faulty = false;
    request->is_simple = true;
    return true;
}

/* On its own, it has the registers that it needs. */
__attribute__((noinline)) unsigned chain_resolve_simple(struct vhost_request *const *requests,
                                                        unsigned count)
{
    struct vhost_request *const *next = requests, *const *end = requests + count;

    while (next < end && likely((*next)->queue->ring.packed ? resolve_three(*next, true)
                                                            : resolve_three(*next, false)))
        next++;
    return next - requests;
}

void chain_prefetch(struct vhost_request *request)
{
    const struct ring *ring = &request->queue->ring;
    char *table;

    if (!ring->packed)
        split_load_first(ring, &request->item);

    struct descriptor first = request->item.first;
    if (likely(first.flags & VRING_DESC_F_INDIRECT)) {
        locate(request->queue->direct_memory, first.address, first.length, &table);
        request->table = table;
        prefetch_read(table);
        prefetch_read((void *)((uintptr_t)table + 3 * DESCRIPTOR_BYTES - 1));
    } else if (!ring->packed) {
        prefetch_read(&ring->split.descriptors[(first.next + 1) & (ring->size - 1)]);
    }
}
