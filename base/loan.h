/*
 * Lends a reactor to a thread of the program that has embedded us.
 *
 * The borrower turns the reactor whenever it likes, between reactor_loan_enter() and
 * reactor_loan_leave(). Others depend on every reactor, for messages and for a store's first
 * writes. So the reactor's own thread stands in once the borrower has stayed away for a millisecond
 * or two, and gives way as soon as it is back. A mutex makes sure that only one of them is inside.
 */
#pragma once

#include "base/reactor.h"

/*
 * These run off the reactors. Each returns when the reactor's own thread has stepped back, or taken
 * over.
 */
void reactor_loan_begin(struct reactor *reactor);
void reactor_loan_end(struct reactor *reactor);

/* Between these two the calling thread is the reactor, and must keep to a reactor's rules. */
void reactor_loan_enter(struct reactor *reactor);
void reactor_loan_leave(void);
