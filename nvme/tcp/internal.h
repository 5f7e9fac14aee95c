/* What the files of the controller share. It is for nvme/tcp/ only, and off the reactors. */
#pragma once

#include "nvme/tcp/state.h"

/* queues.c. Each runs on every reactor, and waits for them. */
/* The queues take the association's links, and no command yet. */
void nvme_tcp_queues_start(struct nvme_tcp_controller *controller);
/* Lets commands in, or with a negative errno keeps them out. */
void nvme_tcp_queues_admit(struct nvme_tcp_controller *controller, int refusal);
void nvme_tcp_queues_age(struct nvme_tcp_controller *controller, uint32_t elapsed_ms);
/* Ends the association, and recalls all commands. Returns whether any had succeeded on it. */
bool nvme_tcp_queues_stop(struct nvme_tcp_controller *controller);

/* reconnect.c */
/* Makes an association, and lists its namespaces. Both are the caller's, unless it fails. */
int nvme_tcp_probe_path(const struct nvme_tcp_controller *controller,
                        const struct nvme_tcp_path *path, struct nvme_tcp_waiter waiter,
                        struct nvme_tcp_association **association, struct nvme_survey *survey,
                        struct error *error);
/*
 * Returns 0 if the association leads to all namespaces that the controller has, 1 if only to some,
 * and a negative errno if to other storage. The last two fill `error`.
 */
int nvme_tcp_compare(const struct nvme_tcp_controller *controller,
                     const struct nvme_tcp_association *association,
                     const struct nvme_survey *survey, struct error *error);
/* Makes it the controller's association, if that succeeds. */
int nvme_tcp_adopt(struct nvme_tcp_controller *controller, struct nvme_tcp_association *association,
                   const struct nvme_survey *survey, struct error *error);
int nvme_tcp_follow_survey(struct nvme_tcp_controller *controller, const char *title,
                           const struct nvme_survey *survey, struct error *error);
/* Returns with an association, or when the controller is closing or has been removed. */
void nvme_tcp_reconnect(struct nvme_tcp_controller *controller, bool at_once);

/* watch.c */
void *nvme_tcp_watch(void *controller);
/* Lets commands in, if the fence has ended. */
void nvme_tcp_open_gate(struct nvme_tcp_controller *controller);
bool nvme_tcp_reset_is_asked(struct nvme_tcp_controller *controller);
void nvme_tcp_note_failure(struct nvme_tcp_controller *controller, const struct error *failure);
