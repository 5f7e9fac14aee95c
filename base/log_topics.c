/* Apart from log.c, so that a program can bring its own log_line(). */
#include "base/log.h"

unsigned log_topics;
