/*
 * What a front end's messages mean, whichever transport brought them. For one session at a time on
 * one thread, off the reactors. Nothing in a message is trusted.
 */
#pragma once

#include "vhost/session/session.h"

/* Returns the vhost-user protocol features that a controller offers. */
uint64_t message_protocol_features(const struct vhost_controller *controller);

/* Checks a message, but not its descriptors. The payload must be zeros past its `size`. */
int message_check(const struct vhost_session *session, const struct vhost_message *message,
                  struct error *error);
/* Returns whether a checked message may come with descriptors. */
bool message_takes_fds(const struct vhost_message *message);
/*
 * Returns whether the front end waits for a payload. Then a failure can be told only by hanging up.
 */
bool message_has_reply(const struct vhost_session *session, const struct vhost_message *message);
/*
 * Carries a checked message out, under the controller's lock. It waits for the session's I/O where
 * it must. Returns 1 if the envelope has become the reply, 0, or a negative errno. The descriptor
 * of SET_BACKEND_REQ_FD is left for the transport.
 */
int message_apply(struct vhost_session *session, struct envelope *envelope, struct error *error);
void message_log_refusal(const struct vhost_session *session, uint32_t type, const char *reason);

/* Returns true once for each change of the configuration space that the front end must hear of. */
bool message_owes_config_notice(struct vhost_session *session);
