/*
 * An NVMe controller, with one queue pair for each reactor. Off the reactors; the calls block.
 *
 * A thread of its own watches for time-outs, faults and events, and resets it when needed. That
 * thread waits for reactors and for `lock`, and never for the control lock, whose holder may be
 * waiting for I/O that only a reset can end.
 */
#pragma once

#include "nvme/pcie/state.h"

/*
 * Takes over the device, even if it fails. `quirks` are beside those of its model. `changed` may
 * be NULL. It is called from any thread when the namespaces have changed, after a reset, and when
 * the drive has failed or been removed. It must not wait.
 */
int nvme_controller_open(struct nvme_device *device, unsigned quirks, void (*changed)(void),
                         struct nvme_controller **opened, struct error *error);
/* With nothing in flight. Shuts the drive down in order, which empties its cache. */
void nvme_controller_close(struct nvme_controller *controller);

/* Any thread may call it. */
struct nvme_cache_history nvme_controller_cache(const struct nvme_controller *controller);
/*
 * This is called before any I/O, where guests that wrote through an earlier process may live on. It
 * leaves the controller failed if it would be so, had that process lived too.
 */
void nvme_controller_take_over(struct nvme_controller *controller,
                               struct nvme_cache_history before);

int nvme_controller_reset(struct nvme_controller *controller, struct error *error);
int nvme_controller_health(struct nvme_controller *controller, union nvme_health *health,
                           struct error *error);

const char *nvme_state_name(enum nvme_state state);
