/* The message that a failed control call hands to whoever asked for it. Any thread. */
#pragma once

#include "base/util.h"

struct error {
    int code;       /* a negative errno */
    char text[512]; /* which object, what went wrong, and what to do */
};

void error_format(struct error *error, int code, const char *format, ...) PRINTF(3);

/* Fills `error` and yields `code`, which is evaluated before anything can change errno. */
#define fail(error, code, ...)                                                                     \
    ({                                                                                             \
        int code_ = (code);                                                                        \
        error_format(error, code_, __VA_ARGS__);                                                   \
        code_;                                                                                     \
    })

/* The negative errno of the call that has just failed. Never 0. */
static inline int last_errno(void)
{
    int code = -errno;

    return code < 0 ? code : -EIO;
}
