/* fio's external engine. A job is a thread with one channel, and each of its files is a bdev. */
#include <fio.h>
#include <optgroup.h>

#include <ringway.h>

struct options {
    struct thread_data *td; /* fio's; also, no option may be at offset 0 */
    char *config;
};

struct job {
    struct ringway_channel *channel;
    struct ringway_disk **disks;
    unsigned disk_count;
    size_t buffer_bytes;
    bool durable;
    struct ringway_completion events[]; /* one for each of iodepth */
};

__attribute__((visibility("default"))) extern struct ioengine_ops ioengine;

static struct fio_option options[] = {
    {
        .name = "ringway_conf",
        .lname = "Ringway's configuration file",
        .type = FIO_OPT_STR_STORE,
        .off1 = offsetof(struct options, config),
        .help = "The JSON file that creates the bdevs, as for ringwayd -c",
        .category = FIO_OPT_C_ENGINE,
        .group = FIO_OPT_G_INVALID,
    },
    {0},
};

/* One library serves all jobs, from the first one's setup until fio exits. */
static struct {
    pthread_mutex_t lock;
    char *config;
    int rc;
} library = {PTHREAD_MUTEX_INITIALIZER};

#define refuse(td, code, format, ...)                                                              \
    ({                                                                                             \
        log_err("ringway: job '%s': " format "\n", (td)->o.name __VA_OPT__(, ) __VA_ARGS__);       \
        td_verror(td, code, "ringway");                                                            \
        1;                                                                                         \
    })

static int check(struct thread_data *td, int rc)
{
    return rc < 0 ? refuse(td, -rc, "%s", ringway_error()) : 0;
}

/* The most of our jobs that can run at one time. A stonewall waits for all jobs before it. */
static unsigned count_channels(void)
{
    unsigned most = 0, count = 0;

    for (unsigned i = 0; i < thread_number; i++) {
        const struct thread_data *td = tnumber_to_td(i);

        if (td->o.stonewall)
            count = 0;
        if (td->io_ops == &ioengine && ++count > most)
            most = count;
    }
    return most;
}

/* If fio gives up on a job that hangs, this is refused, and the end is like a crash. */
static void stop_library(void)
{
    ringway_stop();
}

static int start_library(struct thread_data *td, const char *config)
{
    unsigned channels = count_channels();

    if (channels > RINGWAY_CHANNELS_MAX)
        return refuse(td, EINVAL, "%u jobs would run at once, and the limit is %d", channels,
                      RINGWAY_CHANNELS_MAX);
    if (check(td, ringway_start(channels)))
        return 1;

    int rc = check(td, ringway_configure(config));
    /* Last, so that it runs before the handlers of any library that the bdevs have loaded. */
    atexit(stop_library);
    return rc;
}

/* Both setup() and init() call it, since create_serialize decides which is first. */
static int join_library(struct thread_data *td)
{
    /* With another version, not even `td` can be trusted. */
    if (strcmp(fio_version_string, FIO_HEADERS_VERSION) != 0) {
        log_err("ringway: this engine is for %s, not for %s; run `make fio-engine` again\n",
                FIO_HEADERS_VERSION, fio_version_string);
        return 1;
    }

    const char *config = ((const struct options *)td->eo)->config;
    if (!td->o.use_thread)
        return refuse(td, EINVAL, "jobs must be threads, to share the bdevs: add --thread");
    if (!config)
        return refuse(td, EINVAL, "name the file that creates the bdevs with --ringway_conf");

    pthread_mutex_lock(&library.lock);
    int rc = library.rc;
    if (!library.config) {
        library.config = strdup(config);
        rc = library.rc = start_library(td, config);
    } else if (strcmp(config, library.config) != 0) {
        rc = refuse(td, EINVAL, "all jobs need the same ringway_conf, and another has '%s'",
                    library.config);
    } else if (rc) {
        td_verror(td, EINVAL, "ringway"); /* the first job has told why */
    }
    pthread_mutex_unlock(&library.lock);
    return rc;
}

static int check_geometry(struct thread_data *td, const char *name,
                          struct ringway_geometry geometry)
{
    const bool used[DDIR_RWDIR_CNT] = {td_read(td), td_write(td), td_trim(td)};

    if (geometry.read_only && (td_write(td) || td_trim(td)) && !td->o.verify_only)
        return refuse(td, EROFS, "bdev '%s' is read-only", name);
    for (int direction = 0; direction < DDIR_RWDIR_CNT; direction++)
        if (used[direction] &&
            (td->o.min_bs[direction] | td->o.max_bs[direction] | td->o.ba[direction]) %
                geometry.block_size)
            return refuse(td, EINVAL, "bs and ba must be multiples of %u, the block size of '%s'",
                          geometry.block_size, name);
    return 0;
}

/* It opens each bdev only to learn its size. */
static int setup(struct thread_data *td)
{
    struct fio_file *file;
    unsigned i;

    if (join_library(td))
        return 1;
    if (td->o.pre_read)
        return refuse(td, EINVAL, "a bdev has no page cache: leave out pre_read");
    if (td->o.fsync_on_close)
        return refuse(td, EINVAL, "fsync_on_close works only on files: use end_fsync");
    for_each_file(td, file, i)
    {
        struct ringway_disk *disk;

        if (check(td, ringway_open(file->file_name, &disk)))
            return 1;

        struct ringway_geometry geometry = ringway_geometry(disk);
        ringway_close(disk);
        if (check_geometry(td, file->file_name, geometry))
            return 1;
        file->filetype = FIO_TYPE_BLOCK;
        file->real_file_size = geometry.size;
        fio_file_set_size_known(file);
    }
    return 0;
}

static int init(struct thread_data *td)
{
    if (join_library(td))
        return 1;

    struct job *job = calloc(1, sizeof(*job) + td->o.iodepth * sizeof(job->events[0]));
    if (!job)
        return refuse(td, ENOMEM, "no memory");
    if (check(td, ringway_channel_open(td->o.iodepth, &job->channel))) {
        free(job);
        return 1;
    }
    job->durable = td->o.sync_io;
    td->io_ops_data = job;
    return 0;
}

/* Waits for any requests that an error has left in flight. */
static void close_channel(struct job *job)
{
    if (job->channel)
        ringway_channel_close(job->channel);
    job->channel = NULL;
}

static void cleanup(struct thread_data *td)
{
    struct job *job = td->io_ops_data;

    if (!job)
        return;
    close_channel(job);
    while (job->disk_count)
        ringway_close(job->disks[--job->disk_count]);
    free(job->disks);
    free(job);
}

static int iomem_alloc(struct thread_data *td, size_t bytes)
{
    struct job *job = td->io_ops_data;

    job->buffer_bytes = bytes;
    td->orig_buffer = ringway_alloc(bytes);
    return check(td, td->orig_buffer ? 0 : -ENOMEM);
}

/* This comes before cleanup(), and also after an init() that has failed. */
static void iomem_free(struct thread_data *td)
{
    struct job *job = td->io_ops_data;

    if (!job)
        return;
    close_channel(job);
    ringway_free(td->orig_buffer, job->buffer_bytes);
}

/* fio closes and opens files in mid-run, so a disk stays open until the job ends. */
static int open_file(struct thread_data *td, struct fio_file *file)
{
    struct job *job = td->io_ops_data;

    if (FILE_ENG_DATA(file))
        return 0;

    struct ringway_disk **disks = reallocarray(job->disks, job->disk_count + 1, sizeof(*disks));
    if (!disks)
        return refuse(td, ENOMEM, "no memory");
    job->disks = disks;
    if (check(td, ringway_open(file->file_name, &disks[job->disk_count])))
        return 1;
    FILE_SET_ENG_DATA(file, disks[job->disk_count++]);
    return 0;
}

/* In place of fio's own, which would act on any file that has the bdev's name. */
static int do_nothing(struct thread_data *td, struct fio_file *file)
{
    return 0;
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
    struct job *job = td->io_ops_data;
    struct ringway_request request = {
        .disk = FILE_ENG_DATA(io_u->file),
        .op = io_u->ddir == DDIR_READ    ? RINGWAY_READ
              : io_u->ddir == DDIR_WRITE ? RINGWAY_WRITE
              : io_u->ddir == DDIR_TRIM  ? RINGWAY_DISCARD
                                         : RINGWAY_FLUSH,
        .durable = job->durable,
        .offset = io_u->offset,
        .length = io_u->xfer_buflen,
        .buffer = io_u->xfer_buf,
        .cookie = io_u,
    };

    fio_ro_check(td, io_u);

    int rc = ringway_submit(job->channel, &request);
    if (rc == -EAGAIN)
        return FIO_Q_BUSY;
    io_u->error = -rc;
    return rc < 0 ? FIO_Q_COMPLETED : FIO_Q_QUEUED;
}

static int commit(struct thread_data *td)
{
    struct job *job = td->io_ops_data;

    io_u_mark_submit(td, td->io_u_queued);
    ringway_poll(job->channel, NULL, 0);
    return 0;
}

static int getevents(struct thread_data *td, unsigned min, unsigned max,
                     const struct timespec *timeout)
{
    struct job *job = td->io_ops_data;
    uint64_t timeout_ns = 0;
    struct timespec start;
    unsigned count = 0;

    if (timeout && min) {
        timeout_ns = timeout->tv_sec * 1000000000ULL + timeout->tv_nsec;
        fio_gettime(&start, NULL);
    }
    do
        count += ringway_poll(job->channel, job->events + count, max - count);
    while (count < min && (!timeout || ntime_since_now(&start) < timeout_ns));
    return count;
}

static struct io_u *event(struct thread_data *td, int index)
{
    const struct job *job = td->io_ops_data;
    struct io_u *io_u = job->events[index].cookie;

    io_u->error = -job->events[index].status;
    /* fio itself does not look at the result of a flush that ends later. */
    if (io_u->error && ddir_sync(io_u->ddir))
        (void)refuse(td, io_u->error, "a flush of '%s' has failed", io_u->file->file_name);
    return io_u;
}

struct ioengine_ops ioengine = {
    .name = "ringway",
    .version = FIO_IOOPS_VERSION,
    .flags =
        FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND | FIO_RAWIO | FIO_MEMALIGN | FIO_NO_OFFLOAD,
    .setup = setup,
    .init = init,
    .cleanup = cleanup,
    .iomem_alloc = iomem_alloc,
    .iomem_free = iomem_free,
    .open_file = open_file,
    .invalidate = do_nothing,
    .unlink_file = do_nothing,
    .queue = queue,
    .commit = commit,
    .getevents = getevents,
    .event = event,
    .option_struct_size = sizeof(struct options),
    .options = options,
};
