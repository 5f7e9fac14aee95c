/* A lock-free queue with many producers and one consumer at a time. It allocates nothing. */
#pragma once

#include "base/util.h"

struct mail {
    struct mail *next;
};

struct mailbox {
    struct mail *newest;
};

/* Returns whether the mailbox was empty. It is a full barrier. */
static inline bool mailbox_post(struct mailbox *mailbox, struct mail *mail)
{
    struct mail *newest = load_relaxed(&mailbox->newest);

    do
        mail->next = newest;
    while (!__atomic_compare_exchange_n(&mailbox->newest, &newest, mail, true, __ATOMIC_SEQ_CST,
                                        __ATOMIC_RELAXED));
    return !newest;
}

static inline bool mailbox_is_empty(const struct mailbox *mailbox)
{
    return !load_relaxed(&mailbox->newest);
}

/* Takes all that was posted, oldest first. */
static inline struct mail *mailbox_take(struct mailbox *mailbox)
{
    struct mail *mail = __atomic_exchange_n(&mailbox->newest, NULL, __ATOMIC_ACQ_REL);
    struct mail *oldest = NULL;

    while (mail) {
        struct mail *older = mail->next;

        mail->next = oldest;
        oldest = mail;
        mail = older;
    }
    return oldest;
}
