/*
 * The log, on standard error. Any thread.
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
};

struct log_limit {
    uint64_t window;
    uint32_t lines;
};

void log_start(void);
/* Writes what is still buffered, waiting a second at most. */
void log_stop(void);

void log_line(enum log_level level, const char *format, ...) PRINTF(2);
bool log_limit_allows(struct log_limit *limit);

#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)

/* For lines that a guest, a socket or a disk can cause: 20 in 10 seconds from each call site. */
#define log_limited(level, ...)                                                                    \
    do {                                                                                           \
        static struct log_limit limit_;                                                            \
        if (log_limit_allows(&limit_))                                                             \
            log_line(level, __VA_ARGS__);                                                          \
    } while (0)
#define log_input(...) log_limited(LOG_LEVEL_WARNING, __VA_ARGS__)
