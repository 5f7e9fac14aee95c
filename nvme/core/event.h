/* A controller's asynchronous events. */
#pragma once

#include "nvme/core/spec.h"

/* These take the result of an Asynchronous Event Request. */

static inline bool nvme_event_is_fatal(uint32_t result)
{
    /* An error, namely a persistent internal one. */
    return (result & 7) == 0 && (result >> 8 & 0xff) == 3;
}

/*
 * Returns the event's log page. Until that has been read, a controller sends no more events of the
 * type.
 */
static inline uint8_t nvme_event_log(uint32_t result)
{
    return result >> 16;
}

static inline size_t nvme_event_log_bytes(uint8_t log)
{
    return log == NVME_LOG_CHANGED_NAMESPACES ? NVME_PAGE
           : log == NVME_LOG_ERRORS           ? 64
                                              : sizeof(union nvme_health);
}
