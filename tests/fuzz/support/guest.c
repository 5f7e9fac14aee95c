#include "tests/fuzz/support/guest.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/support/drive.h"
#include "tests/fuzz/support/driver.h"
#include "vhost/ring/life_cycle.h"

/* Guest memory: the drivers' areas, one long table, then data, which runs into a second region. */
#define LONG_ENTRIES 8200
#define LONG_TABLE (GUEST_QUEUES_MAX * DRIVER_AREA_BYTES)
#define DATA (LONG_TABLE + LONG_ENTRIES * 16)
#define HIGH_BYTES (48 * KIB)
#define LOW_BYTES (DATA + 32 * KIB)

#define STEPS_MAX 200
#define TURNS_MAX 100000

enum step {
    STEP_REQUEST,
    STEP_TURN,
    STEP_HOLD,
    STEP_END_IO,
    STEP_LONG_REQUEST,
    STEP_SCRIBBLE,
    STEP_RESTART,
    STEP_OPERATE,
    STEP_CRASH,
    STEP_DAMAGE_RECORD,
    STEPS,
};

static struct lane {
    struct driver driver;
    struct queue_setup setup;
    struct vhost_queue *queue; /* NULL when it was refused */
    size_t record_bytes;
    bool malformed;
} lanes[GUEST_QUEUES_MAX], *lanes_end;

/* Each is an object of its own, so that AddressSanitizer guards its ends. */
static char low[LOW_BYTES] CACHE_ALIGNED, high[HIGH_BYTES] CACHE_ALIGNED;
static const struct guest_memory memory = {
    2, {{0, LOW_BYTES, low, 0}, {LOW_BYTES, HIGH_BYTES, high, LOW_BYTES}}};
static const struct guest_device *device;
static bool scribbled;

bool guest_owns(const void *buffer, size_t bytes)
{
    return range_fits((uintptr_t)buffer - (uintptr_t)low, bytes, sizeof(low)) ||
           range_fits((uintptr_t)buffer - (uintptr_t)high, bytes, sizeof(high));
}

static void write_memory(struct input *input, uint64_t address, uint64_t bytes)
{
    for (uint64_t piece; bytes; address += piece, bytes -= piece) {
        piece = bytes;
        void *host = guest_memory_piece(&memory, address, &piece);

        if (!host)
            return;
        take_bytes(input, host, piece);
    }
}

static void turn(void)
{
    fuzz_turn();
    for (struct lane *lane = lanes; lane < lanes_end; lane++)
        if (!scribbled)
            driver_reap(&lane->driver);
}

static void start(struct lane *lane)
{
    struct error error;

    lane->queue = vhost_queue_start(&lane->setup, reactor_self, &error);
    CHECK(lane->queue || scribbled || lane->malformed);
}

static void check_pool(const struct vhost_queue *queue)
{
    CHECK(queue->free_count == queue->request_count && !queue->deferred && !queue->ended);
    for (unsigned i = 0; i < queue->free_count; i++)
        for (unsigned j = 0; j < i; j++)
            CHECK(*(queue->free_end - 1 - i) != *(queue->free_end - 1 - j));
    CHECK(!memchr(queue->chunk_taken, true, sizeof(queue->chunk_taken)));
}

static void stop(struct lane *lane)
{
    if (!lane->queue)
        return;
    drive_release();
    vhost_queue_begin_stop(lane->queue);
    for (unsigned turns = 0; !event_is_signalled(&lane->queue->stopped); turns++) {
        CHECK(turns < TURNS_MAX);
        fuzz_turn();
    }
    check_pool(lane->queue);

    struct queue_remains remains = vhost_queue_finish_stop(lane->queue);
    CHECK(!remains.broken || scribbled || lane->malformed);
    lane->setup.ring.position = remains.position;
    lane->queue = NULL;
}

/* The queues have to drain to be freed. All that they do to shared memory meanwhile is undone. */
static void crash(struct input *input)
{
    static char saved_low[LOW_BYTES], saved_high[HIGH_BYTES];
    static char records[GUEST_QUEUES_MAX][4 * KIB];

    memcpy(saved_low, low, sizeof(low));
    memcpy(saved_high, high, sizeof(high));
    for (struct lane *lane = lanes; lane < lanes_end; lane++)
        memcpy(records[lane - lanes], lane->setup.ring.record, lane->record_bytes);
    for (struct lane *lane = lanes; lane < lanes_end; lane++)
        stop(lane);
    memcpy(low, saved_low, sizeof(low));
    memcpy(high, saved_high, sizeof(high));

    uint16_t position = take_number(input, 2); /* the record must outrank it */
    for (struct lane *lane = lanes; lane < lanes_end; lane++) {
        memcpy(lane->setup.ring.record, records[lane - lanes], lane->record_bytes);
        lane->setup.ring.position = (struct ring_position){position, position};
        lane->setup.ring.reseed = false;
        start(lane);
    }
}

/* Appends a buffer as one to eight descriptors, of which all but the last have the same length. */
static unsigned cut(struct input *input, struct descriptor whole, struct descriptor *chain)
{
    unsigned count = take_number(input, 1) % (DRIVER_CHAIN_MAX / 2) + 1;
    uint32_t piece = take_number(input, 1);

    for (unsigned i = 0; i < count; i++) {
        chain[i] = whole;
        chain[i].length = i + 1 < count ? MIN(piece, whole.length) : whole.length;
        whole.address += chain[i].length;
        whole.length -= chain[i].length;
    }
    return count;
}

static struct descriptor take_buffer(struct input *input, struct lane *lane, uint16_t flags)
{
    struct descriptor buffer = {DATA + take_number(input, 1) * 257, 0, flags};

    buffer.length = take_number(input, 2);
    lane->malformed |= !range_fits(buffer.address, buffer.length, LOW_BYTES + HIGH_BYTES);
    return buffer;
}

static void add_request(struct input *input, struct lane *lane)
{
    struct descriptor chain[DRIVER_CHAIN_MAX];
    struct descriptor out = take_buffer(input, lane, 0);
    struct descriptor in = take_buffer(input, lane, VRING_DESC_F_WRITE);
    unsigned count = cut(input, out, chain);
    bool indirect = take_number(input, 1) & 1;

    count += cut(input, in, chain + count);
    write_memory(input, out.address, take_number(input, 1));
    lane->malformed |= in.length < device->answer_bytes;
    driver_add(&lane->driver, chain, count, indirect, in.length);
}

/* Thousands of segments, to fill the queue's overflow area. The header is an earlier request's. */
static void add_long_request(struct input *input, struct lane *lane)
{
    unsigned count = take_number(input, 2) % LONG_ENTRIES + 1, readable = take_number(input, 2);
    uint32_t length = take_number(input, 1);

    for (unsigned i = 0; i < count; i++)
        driver_fill_table(&lane->driver, low + LONG_TABLE, i, count,
                          (struct descriptor){DATA, i + 1 < count ? length : device->answer_bytes,
                                              i < readable ? 0 : VRING_DESC_F_WRITE});
    for (struct lane *each = lanes; each < lanes_end; each++)
        each->malformed = true; /* the table may have changed under an earlier request */
    driver_add(&lane->driver, &(struct descriptor){LONG_TABLE, count * 16, VRING_DESC_F_INDIRECT},
               1, false, UINT32_MAX);
}

static void scribble(struct input *input, struct lane *lane)
{
    static const uint64_t parts[] = {0, DRIVER_AVAILABLE, DRIVER_USED, DRIVER_TABLES};
    unsigned part = take_number(input, 1) % (ARRAY_SIZE(parts) + 1);
    uint64_t address = part < ARRAY_SIZE(parts) ? lane->driver.address + parts[part] : DATA;

    address += take_number(input, 2) % KIB;
    scribbled |= address < DATA;
    write_memory(input, address, take_number(input, 1) % 64);
}

static void damage_record(struct input *input, struct lane *lane)
{
    size_t offset = take_number(input, 2) % lane->record_bytes, bytes = take_number(input, 1);

    scribbled = true;
    take_bytes(input, (char *)lane->setup.ring.record + offset,
               MIN(bytes, lane->record_bytes - offset));
}

static void play_step(struct input *input)
{
    unsigned code = take_number(input, 1), choice;
    struct lane *lane = &lanes[(code >> 4) % device->queue_count];

    switch ((code & 0xf) % (device->crashes ? STEPS : STEP_CRASH)) {
    case STEP_REQUEST:
        add_request(input, lane);
        break;
    case STEP_TURN:
        turn();
        break;
    case STEP_HOLD:
        drive.holds = !drive.holds;
        break;
    case STEP_END_IO:
        choice = take_number(input, 1);
        drive_end_one(choice % 32,
                      (int[]){0, 0, 0, 0, -EIO, -ENOSPC, -EROFS, -ENODEV}[choice / 32]);
        break;
    case STEP_LONG_REQUEST:
        add_long_request(input, lane);
        break;
    case STEP_SCRIBBLE:
        scribble(input, lane);
        break;
    case STEP_RESTART:
        stop(lane);
        lane->setup.ring.reseed = true;
        start(lane);
        break;
    case STEP_OPERATE:
        drive_release();
        if (device->operate)
            device->operate(take_number(input, 1));
        break;
    case STEP_CRASH:
        crash(input);
        break;
    case STEP_DAMAGE_RECORD:
        damage_record(input, lane);
        break;
    }
}

static void set_up(struct input *input)
{
    unsigned flags = take_number(input, 1), size = take_number(input, 1) % DRIVER_SIZE_MAX + 1;
    uint16_t position = take_number(input, 2);
    bool packed = flags & 1;
    uint64_t declined = (packed ? 0 : BIT(VIRTIO_F_RING_PACKED)) |
                        (flags & 2 ? BIT(VIRTIO_RING_F_EVENT_IDX) : 0) |
                        (flags & 4 ? BIT(24) - 1 : 0); /* all of the device's own */

    while (!packed && !is_power_of_two(size))
        size++;
    for (struct lane *lane = lanes; lane < lanes_end; lane++) {
        struct vhost_controller *controller = device->queues[lane - lanes].controller;
        unsigned index = device->queues[lane - lanes].index;
        uint64_t address = (lane - lanes) * DRIVER_AREA_BYTES;

        *lane = (struct lane){.driver = {low + address, address, packed, size},
                              .record_bytes = ring_record_bytes(packed, size)};
        driver_start(&lane->driver, position);
        controller->coalescing = (struct coalescing){flags & 8 ? 100 : 0, 100};
        lane->setup = (struct queue_setup){.ring = {.memory = &memory,
                                                    .features = controller->features & ~declined,
                                                    .size = size,
                                                    .descriptors = address,
                                                    .driver_area = address + DRIVER_AVAILABLE,
                                                    .device_area = address + DRIVER_USED,
                                                    .position = lane->driver.position,
                                                    .record = calloc(1, lane->record_bytes)},
                                           .handler = controller->ops->handler(controller, index),
                                           .controller = controller,
                                           .controller_name = controller->name,
                                           .index = index,
                                           .coalescing = &controller->coalescing,
                                           .kick_fd = -1,
                                           .call_fd = -1};
        start(lane);
    }
}

static bool is_owed_answers(const struct lane *lane)
{
    return !scribbled && lane->driver.taken && lane->queue && !lane->queue->broken &&
           !lane->setup.handler->wanted;
}

void guest_run(struct input *input, const struct guest_device *given)
{
    device = given;
    lanes_end = lanes + device->queue_count;
    scribbled = false;
    memset(low, 0, sizeof(low));
    memset(high, 0, sizeof(high));
    set_up(input);
    for (unsigned steps = 0; input->left && steps < STEPS_MAX; steps++)
        play_step(input);

    drive_release();
    turn();
    for (struct lane *lane = lanes; lane < lanes_end; lane++)
        for (unsigned turns = 0; is_owed_answers(lane); turns++) {
            CHECK(turns < TURNS_MAX);
            turn();
        }
    for (struct lane *lane = lanes; lane < lanes_end; lane++) {
        stop(lane);
        free(lane->setup.ring.record);
    }
    turn();
}
