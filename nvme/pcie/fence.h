/*
 * Which PCI functions this process may open. At first that is all of them. The lists are set before
 * there are threads.
 */
#pragma once

#include "base/error.h"

/*
 * Adds to the list of the only ones that are allowed, or of those that are blocked. There cannot be
 * both.
 */
int pci_fence_add(const char *address, bool allows, struct error *error);
/* Blocks all. */
void pci_fence_close(void);
/* Returns -EPERM for one that is kept out. `address` is as pci_address_parse() gives it. */
int pci_fence_check(const char *address, struct error *error);
