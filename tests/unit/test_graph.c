/* Tall stacks, several children, and draining, filtering and replacing a bdev under load. */
#include "tests/unit/support/unit.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/core/children.h"
#include "bdev/core/drain.h"
#include "bdev/core/pool.h"
#include "bdev/core/qos.h"
#include "bdev/layers/split.h"

#define REQUESTS 1000

/* With no base it is a back end, which keeps its requests while `hangs` is set. */
struct node {
    struct bdev bdev;
    struct bdev_user user;
    bool hangs;
    unsigned seen, returned;
    uint64_t last_offset;
    struct bdev_backlog kept;
};

static struct bdev_io ios[REQUESTS];
static unsigned ended, cancelled;
static struct error error;

static bool count_return(struct bdev_io *io, void *context)
{
    ((struct node *)context)->returned++;
    return true;
}

static void node_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct node *node = container_of(bdev, struct node, bdev);

    node->seen++;
    node->last_offset = io->offset;
    if (bdev->base) {
        io->offset += 512;
        bdev_on_return(io, count_return, node);
        bdev_forward(node->user.bdev, io);
    } else if (node->hangs) {
        bdev_backlog_push(&node->kept, io);
    } else {
        bdev_complete(io, 0);
    }
}

static void node_destroy(struct bdev *bdev)
{
    bdev_close(&container_of(bdev, struct node, bdev)->user);
    free(bdev);
}

static const struct bdev_ops node_ops = {"node", "Node", node_submit, node_destroy};

static void on_removed(struct bdev_user *user)
{
    bdev_remove(&container_of(user, struct node, user)->bdev);
}

static void follow(struct bdev_user *user)
{
}

static struct node *make(const char *name, struct node *base)
{
    struct node *node = must_alloc(sizeof(*node));

    node->bdev = (struct bdev){&node_ops, base ? base->bdev.size - 512 : MIB, 512};
    node->user = (struct bdev_user){node->bdev.name, .removed = on_removed, .replaced = follow};
    node->kept.cancel = bdev_complete_cancelled;
    if (base) {
        assert_int_equal(bdev_inherit(&node->bdev, &base->bdev, &error), 0);
        assert_int_equal(bdev_open(&base->bdev, &node->user, &error), 0);
    }
    assert_int_equal(bdev_register(&node->bdev, name, NULL, &error), 0);
    return node;
}

static void on_done(struct bdev_io *io)
{
    assert_true(io->status == 0 || io->status == -ECANCELED);
    assert_null(io->unthrottle);
    *(io->status ? &cancelled : &ended) += 1;
}

static void turn(void)
{
    while (reactor_turn(reactor_self))
        ;
}

static void send_writes(struct bdev *bdev, unsigned first, unsigned count)
{
    if (!first)
        ended = cancelled = 0;
    for (struct bdev_io *io = ios + first; count--; io++) {
        *io = (struct bdev_io){.op = BDEV_WRITE, .length = 512, .done = on_done};
        bdev_submit(bdev, io);
    }
    turn();
}

static void release(struct node *node)
{
    node->hangs = false;
    while (node->kept.waiting.first)
        bdev_complete(bdev_backlog_pop(&node->kept), 0);
    turn();
}

static uint64_t writes_of(struct node *node)
{
    struct bdev_stats sum;

    bdev_stats_collect(&node->bdev, &sum, 0);
    return sum.op[BDEV_WRITE].ops;
}

static void a_tall_stack_serves_more_requests_than_its_pools_hold(void **state)
{
    struct node *nodes[BDEV_HEIGHTS], **top = &nodes[BDEV_HEIGHTS - 1];
    char name[16];

    for (int i = 0; i < BDEV_HEIGHTS; i++) {
        snprintf(name, sizeof(name), "n%d", i);
        nodes[i] = make(name, i ? nodes[i - 1] : NULL);
    }
    assert_int_equal(bdev_inherit(&(struct bdev){0}, &(*top)->bdev, &error), -EINVAL);
    nodes[0]->hangs = true;
    send_writes(&(*top)->bdev, 0, REQUESTS);
    assert_in_range(nodes[0]->seen, 1, REQUESTS - 1);
    release(nodes[0]);
    assert_int_equal(ended, REQUESTS);
    assert_int_equal(nodes[0]->last_offset, 512 * (BDEV_HEIGHTS - 1));
    for (int i = 0; i < BDEV_HEIGHTS; i++) {
        assert_int_equal(writes_of(nodes[i]), REQUESTS);
        assert_int_equal(nodes[i]->returned, i ? REQUESTS : 0);
    }

    /* The submitter can take its requests back, however far down their children are. */
    nodes[0]->hangs = true;
    send_writes(&(*top)->bdev, 0, REQUESTS);
    bdev_cut_off((struct bdev_span){ios, sizeof(ios)});
    turn();
    assert_int_equal(cancelled, REQUESTS);
}

static void a_drain_waits_for_requests_in_flight_and_holds_new_ones(void **state)
{
    struct node *drive = make("drive", NULL), *disk = make("disk", drive);

    drive->hangs = true;
    send_writes(&disk->bdev, 0, 3);
    assert_int_equal(bdev_drain(&disk->bdev, NS_PER_MS, &error), -ETIMEDOUT);
    send_writes(&disk->bdev, 3, 1);
    assert_int_equal(drive->seen, 4);

    drive->hangs = false;
    while (drive->kept.waiting.first)
        bdev_complete(bdev_backlog_pop(&drive->kept), 0);
    assert_int_equal(bdev_drain(&disk->bdev, 60 * NS_PER_S, &error), 0);
    assert_int_equal(ended, 4);
    send_writes(&disk->bdev, 4, 5);
    assert_int_equal(disk->seen, 4);
    bdev_resume(&disk->bdev);
    turn();
    assert_int_equal(ended, 9);
    assert_false(disk->bdev.diverted);
}

static unsigned filtered;

static void filter_submit(struct bdev_filter *filter, struct bdev_io *io)
{
    filtered++;
    bdev_pass(bdev_find("disk", NULL), io);
}

static void a_filter_sees_what_was_held_and_all_that_follows(void **state)
{
    struct bdev *disk = &make("disk", NULL)->bdev;
    struct bdev_filter filter = {filter_submit};

    for (int on = 1; on >= 0; on--) {
        assert_int_equal(bdev_drain(disk, NS_PER_S, &error), 0);
        send_writes(disk, 0, 2);
        bdev_set_filter(disk, on ? &filter : NULL);
        bdev_resume(disk);
        send_writes(disk, 2, 3);
        assert_int_equal(ended, 5);
        assert_int_equal(filtered, 5);
    }
}

static void a_successor_takes_users_limits_statistics_and_throttled_requests(void **state)
{
    struct node *drive = make("drive", NULL), *old = make("old", drive);
    struct node *successor = make("new", make("other drive", NULL));
    struct qos_settings slow = {.per_second[QOS_IOPS] = 10};

    /* As for a volume, whose requests wait at the limits under it before they enter it. */
    old->bdev.on_volume = true;
    bdev_qos_set(&drive->bdev, &slow, NULL);
    slow.per_second[QOS_IOPS] = 20;
    bdev_qos_set(&old->bdev, &slow, NULL);
    send_writes(&old->bdev, 0, 50);
    fake_now += NS_PER_S;
    turn();

    unsigned before = ended;
    assert_in_range(before, 1, 15);
    assert_int_equal(bdev_split_create(&old->bdev, 1, 0, &error), 0);
    struct bdev *part = bdev_split_part(&old->bdev, 0);
    assert_int_equal(bdev_check_replace(&old->bdev, &drive->bdev, &error), -EBUSY);
    assert_int_equal(bdev_check_replace(&old->bdev, part, &error), -EINVAL);
    assert_int_equal(bdev_check_replace(&old->bdev, &successor->bdev, &error), 0);
    assert_int_equal(bdev_drain(&old->bdev, NS_PER_S, &error), 0);
    bdev_replace(&old->bdev, &successor->bdev);
    bdev_exchange_names(&old->bdev, &successor->bdev);
    turn();

    assert_int_equal(ended, 50);
    assert_int_equal(old->seen, before);
    assert_int_equal(writes_of(successor), 50);
    assert_int_equal(bdev_qos_settings(&successor->bdev).per_second[QOS_IOPS], 20);
    assert_ptr_equal(bdev_find("old", NULL), successor);
    bdev_remove(&drive->bdev);
    assert_ptr_equal(bdev_split_part(&successor->bdev, 0), part);
    fake_now += NS_PER_S;
    send_writes(part, 0, 1);
    fake_now += NS_PER_S;
    turn();
    assert_int_equal(writes_of(successor), 51);
}

static unsigned one_vm(const struct bdev_vms *vms)
{
    return 1;
}

static void claims_health_and_the_check_for_vms_follow_every_child(void **state)
{
    struct node *a = make("a", NULL), *top = make("top", a), *b = make("b", NULL);
    struct node *on_b = make("on b", b), *c = make("c", NULL);
    struct bdev_user vm = {"a VM", .removed = bdev_close, .vms = &(struct bdev_vms){one_vm}};
    struct bdev_health health;
    struct control_task task;

    make("apart", NULL);
    bdev_add_child(&top->bdev, &on_b->bdev);
    bdev_add_child(&on_b->bdev, &c->bdev);
    assert_ptr_equal(TAILQ_LAST(&bdevs, bdev_list), top);
    assert_int_equal(bdev_check_child(&c->bdev, &top->bdev, &error), -EINVAL);

    control_task_begin(&task, "a test");
    assert_int_equal(bdev_claim(&c->bdev, &error), 0);
    assert_true(control_is_claimed("bdev", "a") && control_is_claimed("bdev", "b"));
    assert_false(control_is_claimed("bdev", "apart"));
    control_task_end();

    c->hangs = true;
    send_writes(&c->bdev, 0, 1);
    fake_now += 2ULL * BDEV_HUNG_S * NS_PER_S;
    for (int level = 0; level < 3; level++)
        bdev_health_refresh();
    bdev_health_get(&top->bdev, &health);
    assert_int_equal(health.finding.status, BDEV_HUNG);
    assert_string_equal(health.origin, "c");
    release(c);

    assert_int_equal(bdev_open(&top->bdev, &vm, &error), 0);
    assert_int_equal(bdev_check_no_vm(&c->bdev, false, &error), -EBUSY);
    bdev_drop_child(&on_b->bdev, &c->bdev);
    assert_int_equal(bdev_check_no_vm(&c->bdev, false, &error), 0);
    bdev_close(&vm);
}

static void a_fabric_is_known_to_all_that_comes_to_be_above_it(void **state)
{
    struct node *far = make("far", NULL), *local = make("local", NULL);
    struct node *array = make("array", local), *top = make("top", array);

    far->bdev.on_fabric = true;
    assert_false(top->bdev.over_fabric);
    bdev_add_child(&array->bdev, &far->bdev);
    assert_true(top->bdev.over_fabric && make("later", top)->bdev.over_fabric);
    assert_false(top->bdev.on_fabric || local->bdev.over_fabric);
    bdev_drop_child(&array->bdev, &far->bdev);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, bdevs_setup, bdevs_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_tall_stack_serves_more_requests_than_its_pools_hold),
        TEST(a_drain_waits_for_requests_in_flight_and_holds_new_ones),
        TEST(a_filter_sees_what_was_held_and_all_that_follows),
        TEST(a_successor_takes_users_limits_statistics_and_throttled_requests),
        TEST(claims_health_and_the_check_for_vms_follow_every_child),
        TEST(a_fabric_is_known_to_all_that_comes_to_be_above_it),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
