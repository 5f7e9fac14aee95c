/*
 * The log, on standard error. Any thread may use this.
 *
 * After log_start() a thread of its own does the writing, so that a full pipe cannot hold up a
 * reactor. Lines that find its buffer full are counted and dropped.
 */
#pragma once

#include "base/util.h"

enum log_level {
    LOG_LEVEL_ERROR,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_INFO,
    LOG_LEVEL_DETAIL, /* of a topic that is switched on */
};

/* What the log can tell in detail. */
enum log_topic {
    LOG_TOPIC_BDEV,  /* who opens and closes each bdev */
    LOG_TOPIC_RPC,   /* each call of a client, and its outcome */
    LOG_TOPIC_SCSI,  /* commands that end with sense data */
    LOG_TOPIC_VHOST, /* each vhost-user message */
    LOG_TOPICS,
};

/* A bit for each topic that is on. Atomic. */
extern unsigned log_topics;

struct log_limit {
    uint64_t window;
    uint32_t lines;
};

/*
 * These start the writing thread, and stop it. A stop writes what is still buffered, for a second
 * at most.
 */
void log_start(void);
void log_stop(void);

/* Standard error gets the lines of the first `count` levels. At the start that is all of them. */
void log_set_printed_levels(unsigned count);
/*
 * Sets the levels of the copy to the system log, which starts at none. Lines that it has no room
 * for are dropped. One thread at a time may call it. It returns a negative errno if it cannot make
 * a socket.
 */
int log_set_syslog_levels(unsigned count);

void log_line(enum log_level level, const char *format, ...) PRINTF(2);
bool log_limit_allows(struct log_limit *limit);

#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_detail(topic, ...)                                                                     \
    do {                                                                                           \
        if (unlikely(load_relaxed(&log_topics) & BIT(topic)))                                      \
            log_line(LOG_LEVEL_DETAIL, __VA_ARGS__);                                               \
    } while (0)

/* For lines that a guest, a socket or a disk can cause: 20 in 10 seconds from each call site. */
#define log_limited(level, ...)                                                                    \
    do {                                                                                           \
        static struct log_limit limit_;                                                            \
        if (log_limit_allows(&limit_))                                                             \
            log_line(level, __VA_ARGS__);                                                          \
    } while (0)
#define log_input(...) log_limited(LOG_LEVEL_WARNING, __VA_ARGS__)
