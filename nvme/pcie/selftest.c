/* Each check compares the command under test with the simplest reads and writes. */
#include "nvme/pcie/selftest.h"

#include <string.h>

#include "base/clock.h"
#include "base/dma.h"
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"
#include "nvme/pcie/trial.h"

#define SKIP 1 /* from a check, with the reason in its error */
#define FENCE 0xa5
#define LARGEST NVME_TRANSFER_BYTES_MAX

struct session {
    struct trial trial;
    const struct nvme_selftest *test;
};

struct check {
    const char *name;
    int (*run)(struct trial *trial, const struct check *check, struct error *error);
    uint32_t bytes;                    /* made whole blocks, and cut down to what the drive takes */
    uint32_t skew, segment_bytes, gap; /* how the buffers lie; by default in one piece */
    uint32_t flags;
    enum nvme_quirk cure;
};

static int skip(const char *reason, struct error *error)
{
    error_format(error, 0, "%s", reason);
    return SKIP;
}

static uint32_t blocks_within(const struct trial *trial, uint32_t bytes, uint32_t limit)
{
    unsigned shift = trial->geometry.block_shift;

    return MIN(align_up(bytes, BIT(shift)),
               MIN(limit, nvme_max_transfer_bytes(trial->controller))) >>
           shift;
}

/* The commands under test are for blocks 1 to `blocks`. */
static int verify_neighbours(struct trial *trial, uint32_t blocks, uint32_t stamp,
                             struct error *error)
{
    return trial_verify(trial, 0, 1, stamp, error)
               ?: trial_verify(trial, blocks + 1, 1, stamp, error);
}

static unsigned lay_out(const struct trial *trial, const struct check *check, size_t bytes,
                        struct iovec *iov)
{
    char *next = trial->shaped + NVME_PAGE + check->skew;
    unsigned count = 0;

    for (; bytes; bytes -= iov[count++].iov_len) {
        iov[count] = (struct iovec){next, MIN(bytes, check->segment_bytes ?: LARGEST)};
        next += iov[count].iov_len + check->gap;
    }
    return count;
}

static int check_fences(struct trial *trial, const struct iovec *iov, unsigned count,
                        struct error *error)
{
    for (unsigned i = 0; i < count; i++)
        memset(iov[i].iov_base, FENCE, iov[i].iov_len);
    if ((uint8_t)trial->shaped[0] == FENCE &&
        memcmp(trial->shaped, trial->shaped + 1, TRIAL_BYTES - 1) == 0)
        return 0;
    return fail(error, -EIO, "a read has changed memory outside its buffers");
}

static int check_transfer(struct trial *trial, const struct check *check, struct error *error)
{
    uint32_t blocks = blocks_within(trial, check->bytes, LARGEST);
    uint32_t old = trial_new_stamp(trial), new = trial_new_stamp(trial);
    struct iovec iov[LARGEST / NVME_PAGE];
    unsigned count = lay_out(trial, check, (size_t)blocks << trial->geometry.block_shift, iov);
    struct nvme_request request = {NVME_WRITE, .flags = check->flags, blocks, 1, iov, count};
    int rc;

    if (check->segment_bytes % NVME_PAGE && !trial->controller->identity.sgl)
        return skip("SGLs are not used", error);
    trial_fill(trial, iov, count, 1, new);
    if ((rc = trial_write(trial, 0, blocks + 2, old, error)) < 0 ||
        (rc = trial_run(trial, request, error)) < 0 ||
        (rc = verify_neighbours(trial, blocks, old, error)) < 0 ||
        (rc = trial_verify(trial, 1, blocks, new, error)) < 0)
        return rc;
    memset(trial->shaped, FENCE, TRIAL_BYTES);
    request.opcode = NVME_READ;
    request.flags = 0;
    return trial_run(trial, request, error)
               ?: trial_compare(trial, iov, count, 1, new, error)
                      ?: check_fences(trial, iov, count, error);
}

static int check_flush(struct trial *trial, const struct check *check, struct error *error)
{
    uint32_t stamp = trial_new_stamp(trial);

    if (!trial->controller->identity.volatile_cache)
        return skip("the drive has no volatile cache", error);
    return trial_write(trial, 0, 8, stamp, error)
               ?: trial_run(trial, (struct nvme_request){NVME_FLUSH}, error)
                      ?: trial_verify(trial, 0, 8, stamp, error);
}

static int check_zeroes(struct trial *trial, const struct check *check, struct error *error)
{
    uint32_t blocks =
        blocks_within(trial, check->bytes, trial->controller->identity.max_zeroes_bytes);
    struct nvme_request request = {NVME_WRITE_ZEROES, .flags = check->flags, blocks, 1};
    uint32_t stamp = trial_new_stamp(trial);
    int rc;

    if (!blocks)
        return skip("Write Zeroes is not used", error);
    if ((check->flags & NVME_ZEROES_UNMAP) && !trial->geometry.zeroes_may_unmap)
        return skip("Write Zeroes frees no blocks here", error);
    if ((rc = trial_write(trial, 0, blocks + 2, stamp, error)) < 0 ||
        (rc = trial_run(trial, request, error)) < 0)
        return rc;
    return verify_neighbours(trial, blocks, stamp, error)
               ?: trial_verify(trial, 1, blocks, 0, error);
}

static int check_discard(struct trial *trial, const struct check *check, struct error *error)
{
    uint32_t blocks = MIN(blocks_within(trial, check->bytes, LARGEST),
                          trial->controller->identity.max_discard_blocks);
    struct nvme_request request = {NVME_MANAGE_DATASET, .blocks = blocks, 1};
    uint32_t old = trial_new_stamp(trial), new = trial_new_stamp(trial);
    int rc;

    if (!blocks)
        return skip("the drive has no Dataset Management", error);
    if ((rc = trial_write(trial, 0, blocks + 2, old, error)) < 0 ||
        (rc = trial_run(trial, request, error)) < 0 ||
        (rc = verify_neighbours(trial, blocks, old, error)) < 0)
        return rc;
    return trial_write(trial, 1, blocks, new, error) ?: trial_verify(trial, 1, blocks, new, error);
}

/* A drive that drops a bit of the address puts two of these in one place. */
static int check_addresses(struct trial *trial, const struct check *check, struct error *error)
{
    uint64_t last = trial->geometry.blocks - 1;
    uint32_t stamp = trial_new_stamp(trial);
    int rc = 0;

    for (unsigned pass = 0; pass < 2; pass++)
        for (uint64_t block = 0; rc == 0 && block / 2 < last; block = 2 * block ?: 1)
            rc = (pass ? trial_verify : trial_write)(trial, MIN(block, last), 1, stamp, error);
    return rc;
}

static uint32_t queue_blocks(const struct trial *trial)
{
    return MIN(NVME_QUEUE_DEPTH_MAX, TRIAL_BYTES >> trial->geometry.block_shift);
}

static int check_queues(struct trial *trial, const struct check *check, struct error *error)
{
    uint32_t blocks = queue_blocks(trial);
    int rc = 0;

    for (trial->reactor = 0; rc == 0 && trial->reactor < reactor_count; trial->reactor++)
        for (uint32_t sent = 0; rc == 0 && sent < 2 * NVME_QUEUE_ENTRIES_MAX; sent += 2 * blocks) {
            uint32_t stamp = trial_new_stamp(trial);

            rc = trial_write(trial, 0, blocks, stamp, error)
                     ?: trial_verify(trial, 0, blocks, stamp, error);
        }
    trial->reactor = 0;
    return rc;
}

static int check_health(struct trial *trial, const struct check *check, struct error *error)
{
    union nvme_health health;

    return nvme_controller_health(trial->controller, &health, error);
}

/* It names no command that is in flight. Only an answer matters. */
static int check_abort(struct trial *trial, const struct check *check, struct error *error)
{
    struct nvme_controller *controller = trial->controller;

    pthread_mutex_lock(&controller->lock);
    int status = nvme_admin(controller, (struct nvme_command){NVME_ABORT, .dword10 = 1});
    pthread_mutex_unlock(&controller->lock);
    trial->hung |= status < 0;
    return nvme_check(MIN(status, 0), controller->device->address, "Abort", error);
}

static int reset_controller(struct trial *trial, struct error *error)
{
    return nvme_controller_reset(trial->controller, error);
}

static int check_reset_under_load(struct trial *trial, const struct check *check,
                                  struct error *error)
{
    uint32_t blocks = queue_blocks(trial), stamp = trial_new_stamp(trial);

    trial->meanwhile = reset_controller;
    return trial_write(trial, 0, blocks, stamp, error)
               ?: trial_verify(trial, 0, blocks, stamp, error);
}

/* As when the daemon is killed. */
static int reset_function(struct trial *trial, struct error *error)
{
    struct nvme_controller *controller = trial->controller;

    pthread_mutex_lock(&controller->lock);
    nvme_reset_function(controller);
    int rc = nvme_recover(controller, "its PCI function was reset for a test", false, error);
    pthread_mutex_unlock(&controller->lock);
    return rc;
}

static int open_drive(struct trial *trial, struct error *error)
{
    const struct nvme_selftest *test = container_of(trial, struct session, trial)->test;
    struct nvme_device *device;
    int rc;

    if ((rc = nvme_bus.open(test->address, &device, error)) < 0 ||
        (rc = nvme_controller_open(device, test->quirks, NULL, &trial->controller, error)) < 0)
        return rc;
    if (strcmp(trial->controller->identity.serial, test->serial) == 0)
        return dma_map_all(error);
    trial->hung = true;
    return fail(error, -ENODEV, "drive %s (%s) has the serial number '%s', not '%.40s'",
                test->address, trial->controller->identity.model,
                trial->controller->identity.serial, test->serial);
}

static int restart(struct trial *trial, struct error *error)
{
    nvme_controller_close(trial->controller);
    trial->controller = NULL;
    return open_drive(trial, error);
}

static int check_survival(struct trial *trial, int (*event)(struct trial *, struct error *),
                          struct error *error)
{
    uint32_t blocks = queue_blocks(trial), stamp = trial_new_stamp(trial);

    return trial_write(trial, 0, blocks, stamp, error)
               ?: event(trial, error) ?: trial_verify(trial, 0, blocks, stamp, error);
}

static int check_reset(struct trial *trial, const struct check *check, struct error *error)
{
    return check_survival(trial, reset_controller, error);
}

static int check_function_reset(struct trial *trial, const struct check *check, struct error *error)
{
    return check_survival(trial, reset_function, error);
}

static int check_shutdown(struct trial *trial, const struct check *check, struct error *error)
{
    return check_survival(trial, restart, error);
}

static const struct check checks[] = {
    {"one block", check_transfer, 1},
    {"a buffer across two pages", check_transfer, NVME_PAGE, .skew = NVME_PAGE - 4},
    {"a short list of pages", check_transfer, 4 * NVME_PAGE, .skew = 4},
    {"scattered pages", check_transfer, LARGEST, 0, NVME_PAGE, NVME_PAGE},
    {"the largest transfer", check_transfer, LARGEST, .cure = NVME_QUIRK_NO_SGL},
    {"the largest transfer, unaligned", check_transfer, LARGEST, 516, .cure = NVME_QUIRK_NO_SGL},
    {"an SGL of large segments", check_transfer, LARGEST, 8, 48 * KIB + 4, 20,
     .cure = NVME_QUIRK_NO_SGL},
    {"an SGL of small segments", check_transfer, 64 * KIB, 4, 516, 12, .cure = NVME_QUIRK_NO_SGL},
    {"a write with FUA", check_transfer, NVME_PAGE, .flags = NVME_FUA},
    {"Flush", check_flush},
    {"Write Zeroes of one block", check_zeroes, 1, .cure = NVME_QUIRK_NO_WRITE_ZEROES},
    {"the largest Write Zeroes, with FUA", check_zeroes, LARGEST, .flags = NVME_FUA,
     .cure = NVME_QUIRK_NO_WRITE_ZEROES},
    {"Write Zeroes that frees blocks", check_zeroes, LARGEST, .flags = NVME_ZEROES_UNMAP,
     .cure = NVME_QUIRK_NO_WRITE_ZEROES},
    {"a discard", check_discard, LARGEST},
    {"each bit of the address, and the last block", check_addresses},
    {"full queues on each reactor", check_queues},
    {"the health log", check_health},
    {"Abort", check_abort},
    {"a reset with writes in flight", check_reset_under_load,
     .cure = NVME_QUIRK_WAIT_AFTER_DISABLE},
    {"unflushed writes outlast a reset", check_reset},
    {"unflushed writes outlast a function reset", check_function_reset},
    {"unflushed writes outlast a shutdown", check_shutdown},
};

static void run_check(struct trial *trial, const struct nvme_selftest *test,
                      const struct check *check)
{
    struct error error;

    if (trial->hung || !trial->controller ||
        load_acquire(&trial->controller->state) > NVME_RESETTING) {
        test->report(test->context, check->name, NVME_NOT_RUN, "the drive no longer works", 0);
        return;
    }

    unsigned untried = check->cure & ~trial->controller->quirks;
    if (!trial->controller->identity.sgl)
        untried &= ~NVME_QUIRK_NO_SGL;

    int rc = check->run(trial, check, &error);
    enum nvme_verdict verdict = rc < 0 ? NVME_WRONG : rc == SKIP ? NVME_SKIPPED : NVME_PASSED;
    test->report(test->context, check->name, verdict, rc ? error.text : NULL, rc < 0 ? untried : 0);
}

static int choose_namespace(struct trial *trial, const struct nvme_selftest *test,
                            struct error *error)
{
    const struct nvme_namespace *ns;

    nvme_foreach_namespace (ns, trial->controller)
        if (test->nsid ? ns->geometry.nsid == test->nsid : !ns->geometry.refusal[0])
            break;
    if (!ns)
        return fail(error, -ENODEV, "drive %s has no such namespace to serve", test->address);
    trial->geometry = ns->geometry;

    const char *refusal = ns->geometry.refusal[0]  ? ns->geometry.refusal
                          : ns->geometry.read_only ? "it is write-protected"
                          : ns->geometry.blocks < TRIAL_BYTES >> ns->geometry.block_shift
                              ? "it has less than 4 MiB"
                              : NULL;
    return refusal ? fail(error, -ENOTSUP, "namespace %u of drive %s cannot be tested: %s",
                          ns->geometry.nsid, test->address, refusal)
                   : 0;
}

int nvme_selftest(const struct nvme_selftest *test, struct error *error)
{
    char *memory = dma_alloc(2 * TRIAL_BYTES);

    if (!memory)
        return fail(error, -ENOMEM, "no memory is left for a self-test");

    /* What an earlier run has left on the drive must not pass. */
    struct session session = {
        {.shaped = memory, .plain = memory + TRIAL_BYTES, .last_stamp = clock_ns()}, test};
    struct trial *trial = &session.trial;
    int rc = open_drive(trial, error) ?: choose_namespace(trial, test, error);

    for (unsigned i = 0; rc == 0 && i < ARRAY_SIZE(checks); i++)
        run_check(trial, test, &checks[i]);
    /* First, since a drive that is stuck could still reach the memory. */
    if (trial->controller)
        nvme_controller_close(trial->controller);
    dma_free(memory, 2 * TRIAL_BYTES);
    return rc;
}
