/*
 * Confines the real RPC methods, by the linker's --wrap. Only listed methods run, on this process's
 * own files, with small sizes, no waits and no signals. A call that fails must change nothing.
 */
#pragma once

/* After each input. Checks that the saved configuration rebuilds the same one, and undoes it all.
 */
void methods_finish(void);
