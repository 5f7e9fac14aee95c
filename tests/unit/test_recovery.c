/*
 * A process can die after any instruction. So the ring code is single-stepped, the shared memory
 * is copied whenever it has changed, and a new ring recovers from each copy. Every request must
 * then complete exactly once.
 */
#include "tests/unit/support/unit.h"

#include <signal.h>
#include <string.h>

#include "vhost/ring/ring.h"

#define ENTRIES 8
#define CHAIN_MAX 3
#define STATES_MAX 512
#define AVAILABLE BIT(VRING_PACKED_DESC_F_AVAIL)
#define USED BIT(VRING_PACKED_DESC_F_USED)

static struct shared {
    union {
        struct vring_desc split[ENTRIES];
        struct vring_packed_desc packed[ENTRIES];
    };
    uint16_t driver_area[16];
    uint32_t device_area[32];
    uint64_t record[40];
} __attribute__((aligned(16))) shared;

/* The guest's side. A request's id is also its split head, and is part of its addresses. */
struct driver {
    bool packed;
    unsigned size, free_slots;
    unsigned available, used; /* counted without wrapping */
    unsigned chain[ENTRIES];  /* by id; 0 when it is not outstanding */
    uint64_t serial[ENTRIES], next_serial;
    uint64_t seed;
};

static uint16_t lap_flags(const struct driver *driver, unsigned position, uint16_t first,
                          uint16_t second)
{
    return position / driver->size % 2 ? second : first;
}

static void driver_fill(struct driver *driver)
{
    for (unsigned id = 0; id < driver->size; id++) {
        unsigned length = driver->packed ? 1 + random_below(&driver->seed, CHAIN_MAX) : 1;

        if (driver->chain[id] || length > driver->free_slots)
            continue;
        driver->chain[id] = length;
        driver->serial[id] = driver->next_serial++;
        driver->free_slots -= length;
        for (unsigned i = 0; i < length; i++, driver->available++) {
            unsigned slot = driver->available % driver->size;
            uint16_t flags = lap_flags(driver, driver->available, AVAILABLE, USED) |
                             (i + 1 < length ? VRING_DESC_F_NEXT : 0);

            if (driver->packed) {
                shared.packed[slot] = (struct vring_packed_desc){id * 16 + i, 1, id, flags};
            } else {
                shared.split[id] = (struct vring_desc){id * 16, 1};
                shared.driver_area[2 + slot] = id;
                shared.driver_area[1] = driver->available + 1;
            }
        }
    }
}

static void driver_reap(struct driver *driver)
{
    const struct vring_used *used = (void *)shared.device_area;

    for (;;) {
        unsigned slot = driver->used % driver->size;

        if (driver->packed ? (shared.packed[slot].flags & (AVAILABLE | USED)) !=
                                 lap_flags(driver, driver->used, AVAILABLE | USED, 0)
                           : used->idx == (uint16_t)driver->used)
            return;

        unsigned id = driver->packed ? shared.packed[slot].id : used->ring[slot].id;
        assert_true(id < driver->size && driver->chain[id]);
        assert_int_equal(driver->packed ? shared.packed[slot].len : used->ring[slot].len,
                         driver->serial[id]);
        driver->used += driver->chain[id];
        driver->free_slots += driver->chain[id];
        driver->chain[id] = 0;
    }
}

static void open_ring(struct ring *ring, const struct driver *driver, uint16_t position)
{
    static const struct guest_memory memory = {1, {{.size = sizeof(shared), (char *)&shared}}};
    struct ring_setup setup = {.memory = &memory,
                               .features = driver->packed ? BIT(VIRTIO_F_RING_PACKED) : 0,
                               .size = driver->size,
                               .driver_area = offsetof(struct shared, driver_area),
                               .device_area = offsetof(struct shared, device_area),
                               .position = {position, position},
                               .record = shared.record};
    struct error error;

    assert_int_equal(ring_open(ring, &setup, &error), 0);
}

/* Checks that the item is a whole, outstanding request, and gives it its serial as the result. */
static uint64_t serve(const struct ring *ring, const struct driver *driver, struct ring_item *item)
{
    ring_call(load_first, ring, item);

    unsigned id = item->first.address / 16;
    assert_true(id < driver->size && driver->chain[id]);
    for (unsigned i = 0, entry = item->head; driver->packed && i < driver->chain[id]; i++) {
        assert_int_equal(packed_entry_load(ring, entry).address, id * 16 + i);
        entry = ring->pack.links[entry].next;
    }
    item->next = NULL;
    return item->written = driver->serial[id];
}

static struct shared states[STATES_MAX];
static unsigned state_count;

static void on_step(int signal_number)
{
    if (state_count < STATES_MAX && memcmp(&states[state_count - 1], &shared, sizeof(shared)) != 0)
        states[state_count++] = shared;
}

static __attribute__((noinline)) void set_stepping(bool on)
{
#ifdef __x86_64__
    uint64_t trap_flag = 0x100, flags = __builtin_ia32_readeflags_u64();

    __builtin_ia32_writeeflags_u64(on ? flags | trap_flag : flags & ~trap_flag);
#endif
}

/* The front end's position is stale after a crash, so a wrong one is given. */
static void finish_after_crash(struct driver driver, bool guest_ran_meanwhile)
{
    struct ring_item item, *pointer = &item;
    uint64_t last_serial = 0;
    struct ring ring;

    if (guest_ran_meanwhile) {
        driver_reap(&driver);
        driver_fill(&driver);
    }
    open_ring(&ring, &driver, 1);
    driver_reap(&driver);
    for (;;) {
        if (ring.recovered_count)
            item.head = ring.recovered[--ring.recovered_count];
        else if (!ring_call(take, &ring, &pointer, 1))
            break;

        uint64_t serial = serve(&ring, &driver, &item);
        assert_true(serial > last_serial);
        last_serial = serial;
        ring_call(publish, &ring, &item);
        driver_reap(&driver);
    }
    assert_null(ring.fault);
    assert_int_equal(driver.free_slots, driver.size);
    ring_close(&ring);
}

static unsigned crash_in_each_state(const struct driver *driver)
{
    struct shared live = shared;

    assert_true(state_count < STATES_MAX);
    for (unsigned i = 0; i < 2 * state_count; i++) {
        shared = states[i / 2];
        finish_after_crash(*driver, i % 2);
    }
    shared = live;
    return state_count;
}

/* Takes some requests, and publishes a random few of those in flight. */
static void step_through_turn(struct ring *ring, struct driver *driver, struct ring_item **items,
                              unsigned *in_flight)
{
    unsigned wanted = random_below(&driver->seed, driver->size - *in_flight + 1);
    struct ring_item *batch = NULL;

    states[0] = shared;
    state_count = 1;
    set_stepping(true);
    *in_flight += ring_call(take, ring, items + *in_flight, wanted);
    set_stepping(false);

    for (unsigned n = random_below(&driver->seed, *in_flight + 1); n > 0; n--) {
        unsigned pick = random_below(&driver->seed, *in_flight);
        struct ring_item *item = items[pick];

        items[pick] = items[--*in_flight];
        items[*in_flight] = item;
        serve(ring, driver, item);
        item->next = batch;
        batch = item;
    }
    if (!batch)
        return;
    set_stepping(true);
    ring_call(publish, ring, batch);
    set_stepping(false);
}

static void crash_everywhere(bool packed, unsigned size, unsigned start)
{
    struct driver driver = {packed, size, size, start, start, .next_serial = 1, .seed = size};
    struct ring_item storage[ENTRIES], *items[ENTRIES];
    unsigned in_flight = 0, crashes = 0;
    struct ring ring;

#ifndef __x86_64__
    print_message("single-stepping is written for x86-64 only\n");
    skip();
#endif
    memset(&shared, 0, sizeof(shared));
    if (!packed)
        shared.driver_area[1] = ((struct vring_used *)shared.device_area)->idx = start;
    for (unsigned i = 0; i < size; i++)
        items[i] = &storage[i];
    signal(SIGTRAP, on_step);
    open_ring(&ring, &driver, packed ? start | PACKED_WRAP : start);
    for (int turn = 0; turn < 60; turn++) {
        driver_fill(&driver);
        step_through_turn(&ring, &driver, items, &in_flight);
        crashes += crash_in_each_state(&driver);
        driver_reap(&driver);
    }
    ring_close(&ring);
    assert_true(crashes > 150);
}

static void split_rings_recover_from_every_instruction(void **state)
{
    crash_everywhere(false, 8, 65500);
    crash_everywhere(false, 2, 0);
}

static void packed_rings_recover_from_every_instruction(void **state)
{
    crash_everywhere(true, 8, 0);
    crash_everywhere(true, 5, 3);
    crash_everywhere(true, 3, 0);
}

/* A front end can write anything into the record. */
static void damaged_records_stay_in_bounds(void **state)
{
    static const struct guest_memory memory = {1, {{.size = sizeof(shared), (char *)&shared}}};
    unsigned opened = 0, refused = 0;
    uint64_t seed = 1;

    for (int round = 0; round < 20000; round++) {
        struct ring_setup setup = {.memory = &memory,
                                   .features = round % 2 ? BIT(VIRTIO_F_RING_PACKED) : 0,
                                   .size = ENTRIES,
                                   .driver_area = offsetof(struct shared, driver_area),
                                   .device_area = offsetof(struct shared, device_area),
                                   .record = shared.record};
        uint16_t *words = (uint16_t *)shared.record;
        struct error error;
        struct ring ring;

        memset(&shared, 0, sizeof(shared));
        for (int i = 0; i < 30; i++)
            words[random_below(&seed, sizeof(shared.record) / 2)] =
                random_below(&seed, i ? 10 : 65536);
        ((struct split_record *)shared.record)->version = RECORD_VERSION;
        if (ring_open(&ring, &setup, &error) < 0) {
            refused++;
            continue;
        }
        while (ring.recovered_count) {
            struct ring_item item = {.head = ring.recovered[--ring.recovered_count]};

            assert_true(item.head < ENTRIES);
            ring_call(publish, &ring, &item);
        }
        assert_true(!ring.packed || ring.free_count == ENTRIES);
        ring_close(&ring);
        opened++;
    }
    assert_true(opened > 1000 && refused > 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(split_rings_recover_from_every_instruction),
        cmocka_unit_test(packed_rings_recover_from_every_instruction),
        cmocka_unit_test(damaged_records_stay_in_bounds),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
