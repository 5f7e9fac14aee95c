/* Task management (SAM-5, 7). Each function is a barrier over the commands that it affects. */
#include "vhost/scsi/barrier.h"

static void apply(struct scsi_barrier *barrier)
{
    struct scsi_command *command = command_of_barrier(barrier);
    struct scsi_disk *disk = barrier->lun->disk;
    struct scsi_lun *lun;

    if (barrier->only_looks && barrier->found) {
        command->result.response = SCSI_FUNCTION_SUCCEEDED;
    } else if (command->function == SCSI_RESET_NEXUS) {
        scsi_raise(barrier->lun, ATTENTION_NEXUS_LOST);
    } else if (command->function == SCSI_RESET_LUN && is_isolated(barrier->lun)) {
        scsi_raise(barrier->lun, ATTENTION_LUN_RESET);
    } else if (command->function == SCSI_RESET_LUN) {
        disk->modes = (struct scsi_modes){0};
        scsi_disk_update_access(disk);
        LIST_FOREACH (lun, &disk->luns, link)
            scsi_raise(lun, ATTENTION_LUN_RESET);
    }
    barrier_lift(barrier);
}

static void begin(struct scsi_command *command, struct scsi_lun *lun);

static void go_on(struct scsi_barrier *barrier)
{
    struct scsi_command *command = command_of_barrier(barrier);

    begin(command, command->function == SCSI_RESET_NEXUS
                       ? scsi_next_lun(command->target, command->progress + 1)
                       : NULL);
}

/* With no LUN, the function is done. */
static void begin(struct scsi_command *command, struct scsi_lun *lun)
{
    static const enum scsi_scope scopes[] = {
        [SCSI_ABORT_TASK] = SCOPE_TASK,     [SCSI_ABORT_TASK_SET] = SCOPE_LUN,
        [SCSI_CLEAR_TASK_SET] = SCOPE_DISK, [SCSI_RESET_NEXUS] = SCOPE_LUN,
        [SCSI_RESET_LUN] = SCOPE_DISK,      [SCSI_QUERY_TASK] = SCOPE_TASK,
        [SCSI_QUERY_TASK_SET] = SCOPE_LUN,
    };

    if (!lun) {
        command->done(command);
        return;
    }

    enum scsi_scope scope = scopes[command->function];
    command->progress = lun->number;
    command->barrier = (struct scsi_barrier){
        .lun = lun,
        .scope = scope == SCOPE_DISK && is_isolated(lun) ? SCOPE_LUN : scope,
        .only_looks =
            command->function == SCSI_QUERY_TASK || command->function == SCSI_QUERY_TASK_SET,
        .tag = command->tag,
        .unthrottle = command->io.unthrottle,
        .held = apply,
        .lifted = go_on,
    };
    barrier_raise(&command->barrier);
}

void scsi_manage(const struct scsi_port *port, uint8_t target_number, unsigned lun_number,
                 enum scsi_function function, struct scsi_command *command)
{
    const struct scsi_target *target = scsi_find_target(port, target_number);
    struct scsi_lun *lun =
        function == SCSI_RESET_NEXUS ? scsi_next_lun(target, 0) : scsi_find_lun(target, lun_number);

    command->target = target;
    command->function = function;
    command->result = (struct scsi_result){.response = lun      ? SCSI_DELIVERED
                                                       : target ? SCSI_NO_LUN
                                                                : SCSI_NO_TARGET};
    begin(command, lun);
}
