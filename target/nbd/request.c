/* The protocol's "transmission phase": checks a request, serves it in pieces, and replies. */
#include "bdev/core/extents.h"
#include "target/nbd/connection.h"

/* Of a trim or a write-zeroes. Revoking an export waits for one piece. */
#define CLEAR_PIECE_BYTES (64 * MIB)
/* In one reply, for each context. The client asks again for the rest. */
#define EXTENTS_MAX 16384

_Static_assert(EXTENTS_MAX * sizeof(struct nbd_descriptor) <= NBD_BUFFER_BYTES, "they fit");

struct request {
    struct nbd_worker *worker;
    struct nbd_connection *connection;
    uint16_t type, flags;
    uint64_t cookie; /* as it came */
    uint64_t offset, length;
};

/* The protocol has few errors, with Linux's numbers. */
static uint32_t wire_error(int status)
{
    switch (-status) {
    case 0:
    case EPERM:
    case ENOMEM:
    case EINVAL:
    case ENOSPC:
    case EOVERFLOW:
    case ESHUTDOWN:
        return -status;
    case EROFS:
        return EPERM;
    case EDQUOT:
    case EFBIG:
        return ENOSPC;
    case ECANCELED:
        return ESHUTDOWN;
    default:
        return EIO;
    }
}

static bool send_whole(const struct request *request, const void *header, size_t header_bytes,
                       const void *data, size_t data_bytes)
{
    pthread_mutex_lock(&request->connection->sending);

    bool sent = nbd_send(request->connection, header, header_bytes, data, data_bytes);
    pthread_mutex_unlock(&request->connection->sending);
    return sent;
}

static struct nbd_simple_reply simple_reply(const struct request *request, int status)
{
    return (struct nbd_simple_reply){htobe32(NBD_MAGIC_SIMPLE_REPLY), htobe32(wire_error(status)),
                                     request->cookie};
}

static struct nbd_chunk_header chunk(const struct request *request, enum nbd_chunk_type type,
                                     bool is_last, uint32_t bytes)
{
    return (struct nbd_chunk_header){htobe32(NBD_MAGIC_CHUNK),
                                     htobe16(is_last ? NBD_CHUNK_DONE : 0), htobe16(type),
                                     request->cookie, htobe32(bytes)};
}

/* Ends a request that has no data to return. */
static void conclude(const struct request *request, int status)
{
    struct nbd_simple_reply simple = simple_reply(request, status);
    struct {
        uint32_t error;
        uint16_t message_bytes;
    } NBD_WIRE failure = {simple.error};
    size_t bytes = status ? sizeof(failure) : 0;
    struct nbd_chunk_header header =
        chunk(request, status ? NBD_CHUNK_ERROR : NBD_CHUNK_NONE, true, bytes);

    if (request->connection->structured && (status || request->type == NBD_READ))
        send_whole(request, &header, sizeof(header), &failure, bytes);
    else
        send_whole(request, &simple, sizeof(simple), NULL, 0);
}

static int check(const struct request *request)
{
    const struct nbd_connection *connection = request->connection;
    const struct nbd_export_options *export = &connection->export->options;
    unsigned allowed = NBD_FUA;
    bool writes = request->type == NBD_WRITE || request->type == NBD_WRITE_ZEROES;

    if (request->type == NBD_READ)
        allowed |= connection->structured ? NBD_DONT_FRAGMENT : 0;
    else if (request->type == NBD_WRITE_ZEROES)
        allowed |= NBD_NO_HOLE;
    else if (request->type == NBD_BLOCK_STATUS && connection->contexts && request->length)
        allowed |= NBD_REQ_ONE;
    else if (request->type != NBD_WRITE && request->type != NBD_FLUSH && request->type != NBD_TRIM)
        return -EINVAL;
    if (request->flags & ~allowed)
        return -EINVAL;
    if (request->type == NBD_FLUSH)
        return 0;
    if ((writes || request->type == NBD_TRIM) && !export->writable)
        return -EPERM;
    if (!range_fits(request->offset, request->length, bdev_size(export->bdev)))
        return writes ? -ENOSPC : -EINVAL;
    if (request->type == NBD_READ && request->length > NBD_PAYLOAD_BYTES_MAX)
        return request->flags & NBD_DONT_FRAGMENT ? -EOVERFLOW : -EINVAL;
    return (request->offset | request->length) % export->bdev->block_size ? -EINVAL : 0;
}

struct data_header {
    struct nbd_chunk_header chunk;
    uint64_t offset;
} NBD_WIRE;

static struct data_header data_header(const struct request *request, uint64_t done, uint64_t bytes)
{
    return (struct data_header){chunk(request, NBD_CHUNK_OFFSET_DATA,
                                      done + bytes == request->length, sizeof(uint64_t) + bytes),
                                htobe64(request->offset + done)};
}

static uint64_t piece_at(const struct request *request, uint64_t done)
{
    return MIN(request->length - done, NBD_BUFFER_BYTES);
}

static int read_piece(const struct request *request, uint64_t done)
{
    return nbd_do_io(request->worker, BDEV_READ, 0, request->offset + done,
                     piece_at(request, done));
}

static void read_in_chunks(const struct request *request)
{
    for (uint64_t done = 0; done < request->length; done += NBD_BUFFER_BYTES) {
        uint64_t bytes = piece_at(request, done);
        struct data_header header = data_header(request, done, bytes);
        int status = read_piece(request, done);

        if (status < 0)
            conclude(request, status);
        if (status < 0 ||
            !send_whole(request, &header, sizeof(header), request->worker->buffer, bytes))
            return;
    }
}

/* Once such a reply has begun, the protocol leaves no way to report a failure but to hang up. */
static void read_in_one_message(const struct request *request)
{
    struct nbd_connection *connection = request->connection;
    struct nbd_simple_reply simple = simple_reply(request, 0);
    struct data_header structured = data_header(request, 0, request->length);
    const void *buffer = request->worker->buffer;
    uint64_t done = piece_at(request, 0);
    int status = read_piece(request, 0);

    if (status < 0) {
        conclude(request, status);
        return;
    }
    pthread_mutex_lock(&connection->sending);

    bool sent = connection->structured
                    ? nbd_send(connection, &structured, sizeof(structured), buffer, done)
                    : nbd_send(connection, &simple, sizeof(simple), buffer, done);
    for (; sent && done < request->length; done += NBD_BUFFER_BYTES) {
        if (read_piece(request, done) < 0) {
            nbd_drop(connection, "a read has failed in the middle of its reply");
            break;
        }
        sent = nbd_send(connection, NULL, 0, buffer, piece_at(request, done));
    }
    pthread_mutex_unlock(&connection->sending);
}

/* The data of a refused write is read too. Only its last piece is written after the turn. */
static bool serve_write(const struct request *request, int status)
{
    unsigned flags = request->flags & NBD_FUA ? BDEV_FUA : 0;
    uint64_t done = 0;

    if (request->length > NBD_PAYLOAD_BYTES_MAX) {
        nbd_drop(request->connection, "it has begun a write of more than 32 MiB");
        return false;
    }
    do {
        uint64_t bytes = piece_at(request, done);

        if (!nbd_receive(request->connection, request->worker->buffer, bytes))
            return false;
        if (done + bytes == request->length)
            nbd_pass_turn(request->worker);
        if (status == 0)
            status = nbd_do_io(request->worker, BDEV_WRITE, flags, request->offset + done, bytes);
        done += bytes;
    } while (done < request->length);
    conclude(request, status);
    return true;
}

static int clear(const struct request *request)
{
    enum bdev_op op = request->type == NBD_TRIM ? BDEV_DISCARD : BDEV_WRITE_ZEROES;
    unsigned flags =
        op == BDEV_WRITE_ZEROES && !(request->flags & NBD_NO_HOLE) ? BDEV_MAY_UNMAP : 0;
    uint64_t end = request->offset + request->length;
    int status = 0;

    /* Pieces end at round offsets, so that none cuts through a cluster that could be freed. */
    for (uint64_t at = request->offset, next; at < end && status == 0; at = next) {
        next = MIN(align_up(at + 1, CLEAR_PIECE_BYTES), end);
        status = nbd_do_io(request->worker, op, flags, at, next - at);
    }
    return status == 0 && request->flags & NBD_FUA ? nbd_do_io(request->worker, BDEV_FLUSH, 0, 0, 0)
                                                   : status;
}

static uint32_t state_in(enum nbd_context context, unsigned flags)
{
    if (context == NBD_CONTEXT_ALLOCATION)
        return flags & BDEV_EXTENT_ZEROS ? NBD_STATE_HOLE | NBD_STATE_ZERO : 0;
    return context == NBD_CONTEXT_CHANGED ? !(flags & BDEV_EXTENT_UNCHANGED)
                                          : !!(flags & BDEV_EXTENT_LOST);
}

/* Fills the worker's buffer with descriptors. Returns how many, or an errno. */
static int describe_extents(const struct request *request, enum nbd_context context)
{
    const struct nbd_export *export = request->connection->export;
    struct bdev *since = context == NBD_CONTEXT_CHANGED ? export->options.since : NULL;
    struct nbd_descriptor *list = request->worker->buffer;
    struct bdev_extent extent;
    uint64_t done = 0;
    int count = 0;

    for (int i = 0; i < EXTENTS_MAX && done < request->length; i++, done += extent.length) {
        int rc = load_relaxed(&export->revoked)
                     ? -ESHUTDOWN
                     : bdev_extent(export->options.bdev, since, request->offset + done,
                                   request->length - done, &extent);

        if (rc < 0)
            return rc;

        uint32_t state = htobe32(state_in(context, extent.flags));
        if (count && list[count - 1].state == state)
            list[count - 1].length = htobe32(be32toh(list[count - 1].length) + extent.length);
        else if (count && request->flags & NBD_REQ_ONE)
            break;
        else
            list[count++] = (struct nbd_descriptor){htobe32(extent.length), state};
    }
    return count;
}

static void serve_block_status(const struct request *request)
{
    for (unsigned left = request->connection->contexts; left;) {
        enum nbd_context context = __builtin_ctz(left);
        int count = describe_extents(request, context);

        if (count < 0) {
            conclude(request, count);
            return;
        }
        left &= left - 1;

        size_t bytes = count * sizeof(struct nbd_descriptor);
        struct {
            struct nbd_chunk_header chunk;
            uint32_t context;
        } NBD_WIRE header = {
            chunk(request, NBD_CHUNK_BLOCK_STATUS, !left, sizeof(uint32_t) + bytes),
            htobe32(context)};
        send_whole(request, &header, sizeof(header), request->worker->buffer, bytes);
    }
}

static void serve(const struct request *request)
{
    bool in_chunks = request->connection->structured && !(request->flags & NBD_DONT_FRAGMENT);

    if (request->type == NBD_FLUSH)
        conclude(request, nbd_do_io(request->worker, BDEV_FLUSH, 0, 0, 0));
    else if (request->length == 0)
        conclude(request, 0);
    else if (request->type == NBD_BLOCK_STATUS)
        serve_block_status(request);
    else if (request->type != NBD_READ)
        conclude(request, clear(request));
    else if (in_chunks)
        read_in_chunks(request);
    else
        read_in_one_message(request);
}

bool nbd_serve_request(struct nbd_worker *worker)
{
    struct nbd_connection *connection = worker->connection;
    struct nbd_command_header header;

    if (!nbd_receive(connection, &header, sizeof(header)))
        return false;
    if (be32toh(header.magic) != NBD_MAGIC_REQUEST) {
        nbd_drop(connection, "it has sent something other than a request");
        return false;
    }

    const struct request request = {.worker = worker,
                                    .connection = connection,
                                    .type = be16toh(header.type),
                                    .flags = be16toh(header.flags),
                                    .cookie = header.cookie,
                                    .offset = be64toh(header.offset),
                                    .length = be32toh(header.length)};
    if (request.type == NBD_DISC)
        return false;

    int status = check(&request);
    if (request.type == NBD_WRITE)
        return serve_write(&request, status);
    nbd_pass_turn(worker);
    if (status < 0)
        conclude(&request, status);
    else
        serve(&request);
    return true;
}
