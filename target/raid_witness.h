/*
 * Keeps the notes of `raid_witness` (bdev/layers/raid.h) in the state folder: for each mirror that
 * the daemon has stopped, a file "raid-ID" with its generation and a newline.
 */
#pragma once

/*
 * Starts keeping notes, from the main thread. The descriptor of the folder stays open until all
 * arrays have stopped.
 */
void raid_witness_start(int folder_fd);
