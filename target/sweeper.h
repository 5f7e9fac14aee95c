/*
 * A process cannot exit while the kernel has one of its threads waiting for a hung disk, and until
 * it exits, it keeps all its descriptors. Its VMs would see no disconnect, and no new daemon could
 * have its sockets, its state folder or its healthy disks.
 *
 * The sweeper is a small process that shares the daemon's table of descriptors, and closes them
 * as soon as the daemon has been killed. A call that is under way holds its own file open, with its
 * locks. So a hung disk stays locked until the last old request to it has ended, and no other does.
 *
 * A VM's socket is closed only when its disks' locks have gone (base/fd_deps.h). With no back end,
 * a guest could reset and reuse memory that an old request has yet to read or write.
 */
#pragma once

#include "base/error.h"

/* Starts the sweeper. It is called once, before there are other threads. */
int sweeper_start(struct error *error);

/*
 * Names one descriptor that stays open until the process has really exited, or -1 for none. Any
 * thread may call it.
 */
void sweeper_spare(int fd);
