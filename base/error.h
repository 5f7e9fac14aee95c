/* The message that a failed control call hands to whoever asked for it. Any thread may use this. */
#pragma once

#include "base/util.h"

struct error {
    int code;       /* a negative errno */
    char text[512]; /* which object, what went wrong, and what to do */
    /*
     * These three are for programs. With no reason, the code implies one. docs/rpc.md lists them.
     */
    const char *reason;
    const char *kind; /* of the object, or NULL */
    char object[128];
};

void error_format(struct error *error, int code, const char *format, ...) PRINTF(3);

/* Fills `error` and yields `code`, which is evaluated before anything can change errno. */
#define fail(error, code, ...)                                                                     \
    ({                                                                                             \
        int code_ = (code);                                                                        \
        error_format(error, code_, __VA_ARGS__);                                                   \
        code_;                                                                                     \
    })

/* `reason` and `kind` are string literals. */
void error_set_reason(struct error *error, const char *reason, const char *kind, const char *name);
bool error_is(const struct error *error, const char *reason);

/* Like fail(), for a failure that a program may want to tell from others with the same code. */
#define fail_for(error, code, reason, kind, name, ...)                                             \
    ({                                                                                             \
        int failure_ = fail(error, code, __VA_ARGS__);                                             \
        error_set_reason(error, reason, kind, name);                                               \
        failure_;                                                                                  \
    })

/* Returns the negative errno of the call that has just failed, and never 0. */
static inline int last_errno(void)
{
    int code = -errno;

    return code < 0 ? code : -EIO;
}
