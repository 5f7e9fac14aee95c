#include "base/log.h"

#include <fcntl.h>
#include <limits.h>
#include <locale.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#define LINE_BYTES 1024
#define LIMIT_LINES 20
#define LIMIT_WINDOW_S 10

/* The buffer is a pipe: writes up to PIPE_BUF are whole, need no lock, and can refuse to wait. */
_Static_assert(LINE_BYTES <= PIPE_BUF, "a line must be one atomic write");

static int buffer_in = -1, buffer_out = -1;
static uint64_t dropped;
static pthread_t writer;
static unsigned printed_levels = UINT_MAX, syslog_levels;
static int syslog_fd = -1;

static void write_out(const char *text, size_t bytes)
{
    while (bytes) {
        ssize_t written = write(STDERR_FILENO, text, bytes);

        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0)
            return;
        text += written;
        bytes -= written;
    }
}

/* Copies the buffer out until it meets the NUL byte of log_stop(). */
static void *writer_main(void *unused)
{
    char text[PIPE_BUF];

    for (;;) {
        ssize_t bytes = read(buffer_out, text, sizeof(text));

        if (bytes <= 0)
            continue;
        size_t length = strnlen(text, bytes);
        write_out(text, length);
        if (length < (size_t)bytes)
            return NULL;
        uint64_t lost = __atomic_exchange_n(&dropped, 0, __ATOMIC_RELAXED);
        if (lost)
            log_warning("%lu log lines were dropped: standard error is too slow", lost);
    }
}

static bool changes_direction(wchar_t c)
{
    return c == 0x61c || c == 0x200e || c == 0x200f || (c >= 0x202a && c <= 0x202e) ||
           (c >= 0x2066 && c <= 0x2069);
}

/* Text from outside must not forge a line, or steer a terminal. Returns the new length. */
static size_t make_printable(char *text)
{
    size_t length = 0, end = strlen(text);

    for (size_t at = 0, bytes; at < end; at += bytes) {
        wchar_t c = 0;

        bytes = mbrtowc(&c, text + at, end - at, &(mbstate_t){0});
        if (bytes > end - at)
            bytes = 1;
        if (iswprint(c) && !changes_direction(c)) {
            memmove(text + length, text + at, bytes);
            length += bytes;
        } else {
            text[length++] = '?';
        }
    }
    return length;
}

void log_start(void)
{
    int ends[2];

    /* The first conversion allocates, which must not happen on a reactor. */
    setlocale(LC_CTYPE, "C.UTF-8");
    make_printable((char[]){"a"});
    if (pipe2(ends, O_CLOEXEC) < 0)
        return;
    fcntl(ends[1], F_SETFL, O_NONBLOCK);
    fcntl(ends[1], F_SETPIPE_SZ, 256 * KIB);
    buffer_out = ends[0];
    if (pthread_create(&writer, NULL, writer_main, NULL)) {
        close(ends[0]);
        close(ends[1]);
        return;
    }
    pthread_setname_np(writer, "log");
    store_release(&buffer_in, ends[1]);
}

void log_stop(void)
{
    int fd = __atomic_exchange_n(&buffer_in, -1, __ATOMIC_ACQ_REL);
    struct timespec deadline;

    if (fd < 0 || write(fd, "", 1) != 1)
        return;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    pthread_timedjoin_np(writer, NULL, &deadline);
}

void log_set_printed_levels(unsigned count)
{
    store_relaxed(&printed_levels, count);
}

int log_set_syslog_levels(unsigned count)
{
    if (count && syslog_fd < 0 &&
        (syslog_fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) < 0)
        return -errno;
    store_release(&syslog_levels, count);
    return 0;
}

/* syslog() locks, allocates and waits, so a reactor could not call it. */
static void send_to_syslog(enum log_level level, const char *text, int length)
{
    static const int priorities[] = {LOG_ERR, LOG_WARNING, LOG_NOTICE, LOG_INFO};
    static const struct sockaddr_un address = {AF_UNIX, _PATH_LOG};
    char datagram[LINE_BYTES + 32];
    int bytes = snprintf(datagram, sizeof(datagram), "<%d>ringwayd[%d]: %.*s",
                         LOG_DAEMON | priorities[level], (int)getpid(), length, text);

    sendto(syslog_fd, datagram, bytes, 0, (const struct sockaddr *)&address, sizeof(address));
}

static void print(const char *line, size_t length)
{
    int fd = load_acquire(&buffer_in);

    if (fd < 0)
        write_out(line, length);
    else if (write(fd, line, length) < 0)
        __atomic_fetch_add(&dropped, 1, __ATOMIC_RELAXED);
}

void log_line(enum log_level level, const char *format, ...)
{
    static const char *const names[] = {"error", "warning", "info", "detail"};
    int saved_errno = errno;
    char line[LINE_BYTES];
    struct timespec now;
    struct tm date;
    va_list arguments;

    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(line, sizeof(line), "%FT%T", gmtime_r(&now.tv_sec, &date));
    length += snprintf(line + length, sizeof(line) - length, ".%03ldZ %s: ", now.tv_nsec / 1000000,
                       names[level]);
    size_t start = length;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof(line) - length, format, arguments);
    va_end(arguments);

    length = make_printable(line);
    if (level < load_acquire(&syslog_levels))
        send_to_syslog(level, line + start, (int)(length - start));
    line[length++] = '\n';
    if (level < load_relaxed(&printed_levels))
        print(line, length);
    errno = saved_errno;
}

bool log_limit_allows(struct log_limit *limit)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    uint64_t window = now.tv_sec / LIMIT_WINDOW_S;
    if (__atomic_exchange_n(&limit->window, window, __ATOMIC_RELAXED) != window)
        store_relaxed(&limit->lines, 0);

    uint32_t earlier = __atomic_fetch_add(&limit->lines, 1, __ATOMIC_RELAXED);
    if (earlier == LIMIT_LINES)
        log_warning("more lines of this kind are left out for up to %d s", LIMIT_WINDOW_S);
    return earlier < LIMIT_LINES;
}
