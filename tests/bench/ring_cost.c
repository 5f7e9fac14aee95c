/*
 * Serves 4 KiB reads from null disks on one thread, for callgrind to count. All that the target
 * does happens inside counted_turn(), and the guests refill their rings between the calls.
 *
 * usage: ring-cost blk|scsi split|packed VMS DEPTH IOS
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/backends/memory.h"
#include "vhost/blk/blk.h"
#include "vhost/ring/life_cycle.h"
#include "vhost/ring/poller.h"
#include "vhost/scsi/virtio/controller.h"

#define RING_SIZE 128
#define VMS_MAX 256
#define FLAG_AVAILABLE BIT(VRING_PACKED_DESC_F_AVAIL)
#define FLAG_USED BIT(VRING_PACKED_DESC_F_USED)

union any_descriptor {
    struct vring_desc split;
    struct vring_packed_desc packed;
};

struct request {
    union any_descriptor table[3];
    struct virtio_blk_outhdr blk;
    struct virtio_scsi_cmd_req scsi;
    struct virtio_scsi_cmd_resp answer;
} CACHE_ALIGNED;

/* Its addresses are offsets in this. */
struct guest {
    union any_descriptor descriptors[RING_SIZE];
    struct {
        uint16_t flags, index, ring[RING_SIZE + 1];
    } driver CACHE_ALIGNED;
    struct {
        uint16_t flags, index;
        struct vring_used_elem ring[RING_SIZE + 1];
    } device CACHE_ALIGNED;
    struct request requests[RING_SIZE];
    char data[4096];

    uint64_t sent;
    struct guest_memory memory;
    struct vhost_blk blk;
    struct vhost_scsi scsi;
    struct vhost_queue *queue;
};

static bool scsi, packed;
static uint64_t now;

static uint64_t read_clock(void)
{
    return now;
}

static __attribute__((noinline)) void counted_turn(void)
{
    reactor_turn(reactor_self);
}

static union any_descriptor describe(const struct guest *guest, const void *buffer, uint32_t bytes,
                                     uint16_t flags, uint16_t next)
{
    uint64_t address = (const char *)buffer - (const char *)guest;

    return packed ? (union any_descriptor){.packed = {address, bytes, next,
                                                      flags & ~VRING_DESC_F_NEXT}}
                  : (union any_descriptor){.split = {address, bytes, flags, next}};
}

static void build(const struct guest *guest, struct request *request)
{
    const uint16_t writes = VRING_DESC_F_WRITE, next = VRING_DESC_F_NEXT;
    union any_descriptor *table = request->table;

    request->scsi = (struct virtio_scsi_cmd_req){.lun = {1}, .cdb = {0x28, [8] = 8}};
    if (scsi) {
        table[0] = describe(guest, &request->scsi, sizeof(request->scsi), next, 1);
        table[1] = describe(guest, &request->answer, sizeof(request->answer), writes | next, 2);
        table[2] = describe(guest, guest->data, sizeof(guest->data), writes, 0);
    } else {
        table[0] = describe(guest, &request->blk, sizeof(request->blk), next, 1);
        table[1] = describe(guest, guest->data, sizeof(guest->data), writes | next, 2);
        table[2] = describe(guest, &request->answer, 1, writes, 0);
    }
}

/* A null disk ends requests in order, so each has the slot of its place in the ring. */
static void refill(struct guest *guest, unsigned depth)
{
    for (; guest->sent < guest->queue->requests + depth; guest->sent++) {
        unsigned slot = guest->sent % RING_SIZE;
        uint16_t lap = !packed ? 0 : guest->sent / RING_SIZE % 2 ? FLAG_USED : FLAG_AVAILABLE;
        const struct request *request = &guest->requests[slot];

        guest->descriptors[slot] = describe(guest, request->table, sizeof(request->table),
                                            VRING_DESC_F_INDIRECT | lap, slot);
        guest->driver.ring[slot] = slot;
        guest->driver.index += !packed;
    }
}

static void ignore_change(struct scsi_port *port, enum scsi_change change, unsigned target,
                          unsigned lun)
{
}

static int start(struct guest *guest, unsigned number, struct error *error)
{
    static const struct coalescing coalescing;
    static struct meter meter; /* there is one reactor */
    char name[16];
    struct bdev_memory_options disk = {.name = name, .num_blocks = GIB, .block_size = 512};

    snprintf(name, sizeof(name), "vm%u", number);
    guest->memory = (struct guest_memory){1, {{.size = sizeof(*guest), (char *)guest}}};
    guest->scsi.port = (struct scsi_port){.name = "port", .changed = ignore_change};
    guest->blk.controller.meters = guest->scsi.controller.meters = &meter;
    for (unsigned slot = 0; slot < RING_SIZE; slot++)
        build(guest, &guest->requests[slot]);
    if (bdev_null_create(&disk, &guest->blk.bdev, error) < 0 ||
        scsi_port_attach(&guest->scsi.port, 0, 0, guest->blk.bdev, (struct scsi_lun_options){0},
                         error) < 0)
        return error->code;
    guest->queue = vhost_queue_start(
        &(struct queue_setup){
            .ring = {.memory = &guest->memory,
                     .features =
                         BIT(VIRTIO_RING_F_EVENT_IDX) | (packed ? BIT(VIRTIO_F_RING_PACKED) : 0),
                     .size = RING_SIZE,
                     .driver_area = offsetof(struct guest, driver),
                     .device_area = offsetof(struct guest, device),
                     .position = {packed ? PACKED_WRAP : 0, packed ? PACKED_WRAP : 0}},
            .handler = scsi ? &scsi_request_handler : &vhost_blk_handler,
            .controller = scsi ? &guest->scsi.controller : &guest->blk.controller,
            .controller_name = "vm",
            .coalescing = &coalescing,
            .kick_fd = -1,
            .call_fd = -1},
        reactor_self, error);
    return guest->queue ? 0 : error->code;
}

int main(int argc, char **argv)
{
    unsigned long vms = argc == 6 ? strtoul(argv[3], NULL, 10) : 0;
    unsigned long depth = vms ? strtoul(argv[4], NULL, 10) : 0;
    struct error error;
    uint64_t reads = 0;

    if (!depth || vms > VMS_MAX || depth > RING_SIZE) {
        fputs("usage: ring-cost blk|scsi split|packed VMS(..256) DEPTH(..128) IOS\n", stderr);
        return 2;
    }
    scsi = strcmp(argv[1], "scsi") == 0;
    packed = strcmp(argv[2], "packed") == 0;
    reactors_start_manual(read_clock);
    bdevs_start();
    pollers_start();

    struct guest *guests = pages_alloc(vms * sizeof(*guests));
    ASSERT(guests);
    for (unsigned i = 0; i < vms; i++)
        if (start(&guests[i], i, &error) < 0) {
            fprintf(stderr, "ring-cost: %s\n", error.text);
            return 1;
        }
    for (uint64_t wanted = strtoul(argv[5], NULL, 10); reads < wanted; now += 1000) {
        for (unsigned i = 0; i < vms; i++)
            refill(&guests[i], depth);
        counted_turn();
        reads = 0;
        for (unsigned i = 0; i < vms; i++) {
            ASSERT(!guests[i].queue->broken);
            reads += guests[i].blk.bdev->stats->op[BDEV_READ].ops;
        }
    }
    printf("{\"ios\": %lu}\n", reads);
    return 0;
}
