/*
 * A mirror's superblocks and bitmap, on its home reactor. Two activities go on side by side, each
 * in rounds of one request to each leg: writing the metadata, and flushing so that marks can be
 * cleared. All who ask during a round share the next one.
 *
 * An example: a write finds region 7 clean, and asks. The region is WANTED, then MARKING while the
 * bitmap is written, then DIRTY, and the write goes on. After a whole period with no write to it,
 * it is CLEANING. Each reactor is asked for its writes in flight, and all legs are flushed. If no
 * write has turned up by then it is CLEAN, and the bitmap is written again.
 */
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/layers/raid/mirror.h"

#define CLEAN_PERIOD_NS (5 * NS_PER_S)

static void start_writing(struct mirror *mirror);
static void end_writing(struct mirror *mirror);
static void start_cleaning(struct mirror *mirror);
static void end_cleaning(struct mirror *mirror);

static void push(struct ledger_wait **list, struct ledger_wait *wait)
{
    wait->next = *list;
    *list = wait;
}

static void release(struct ledger_wait **list, int status)
{
    struct ledger_wait *wait = *list;

    *list = NULL;
    for (struct ledger_wait *next; wait; wait = next) {
        next = wait->next;
        wait->status = status;
        wait->done(wait);
    }
}

static void set_state(struct mirror *mirror, unsigned region, enum region_state state)
{
    uint8_t *byte = &mirror->ledger.bits[region / 8];

    *byte = (*byte & ~BIT(region % 8)) | (state != REGION_CLEAN) << region % 8;
    store_release(&mirror->states[region], state);
}

static void change_states(struct mirror *mirror, enum region_state from, enum region_state to)
{
    const uint8_t *states = mirror->states, *end = states + mirror->region_count;

    for (const uint8_t *at = states; (at = memchr(at, from, end - at)); at++)
        set_state(mirror, at - states, to);
}

static unsigned members_of(const struct raid_super *super)
{
    unsigned members = 0;

    for (unsigned i = 0; i < MIRROR_LEGS_MAX; i++)
        members |= !uuid_is_null(super->members[i].id) << i;
    return members;
}

/* Rounds. */

static void begin_round(struct ledger_round *round)
{
    *round = (struct ledger_round){.busy = true, .riding = round->waiting};
}

static void review_round(struct mirror *mirror, enum ledger_activity activity, unsigned ended)
{
    struct ledger_round *round = &mirror->ledger.rounds[activity];
    bool was_waiting = round->awaited;

    round->awaited &= ~ended & mirror_live(mirror);
    if (was_waiting && !round->awaited)
        (activity == LEDGER_WRITE ? end_writing : end_cleaning)(mirror);
}

void ledger_review(void *argument)
{
    struct mirror *mirror = argument;

    review_round(mirror, LEDGER_WRITE, 0);
    review_round(mirror, LEDGER_FLUSH, 0);
    if (mirror_owes_commit(mirror))
        start_writing(mirror);
}

static void io_done(struct bdev_io *io)
{
    struct ledger_io *own = container_of(io, struct ledger_io, io);
    struct mirror_leg *leg = own->leg;
    struct mirror *mirror = leg->mirror;
    enum ledger_activity activity = own - leg->ios;
    struct ledger_round *round = &mirror->ledger.rounds[activity];

    leg->in_flight[reactor_self->index].count--;
    if (mirror->legs[leg->index] != leg || !(round->awaited & BIT(leg->index)))
        return;
    if (io->status && !mirror_drop(leg, io->status))
        round->status = io->status;
    review_round(mirror, activity, BIT(leg->index));
}

static void watch(struct timer *timer)
{
    struct mirror *mirror = container_of(timer, struct mirror, ledger.watchdog);
    struct ledger_round *rounds = mirror->ledger.rounds;
    unsigned overdue = 0;

    for (int activity = 0; activity < LEDGER_ACTIVITIES; activity++)
        if (rounds[activity].awaited && ++rounds[activity].age > MIRROR_WATCH_ROUNDS)
            overdue |= rounds[activity].awaited;
    mirror_drop_overdue(mirror, overdue);
    if (rounds[LEDGER_WRITE].awaited | rounds[LEDGER_FLUSH].awaited)
        timer_set(timer, reactor_self->now + mirror->watch_ticks);
}

static void send(struct mirror_leg *leg, enum ledger_activity activity, unsigned flags,
                 uint64_t offset, uint64_t length)
{
    struct ledger *ledger = &leg->mirror->ledger;
    struct ledger_io *own = &leg->ios[activity];

    *own = (struct ledger_io){{.op = activity == LEDGER_WRITE ? BDEV_WRITE : BDEV_FLUSH,
                               .flags = flags | BDEV_INTERNAL,
                               .iov_count = activity == LEDGER_WRITE,
                               .iov = &own->iov,
                               .offset = offset,
                               .length = length,
                               .done = io_done},
                              {leg->pages + offset, length},
                              leg};
    ledger->rounds[activity].awaited |= BIT(leg->index);
    if (!timer_is_set(&ledger->watchdog))
        timer_set(&ledger->watchdog, reactor_self->now + leg->mirror->watch_ticks);
    leg->in_flight[reactor_self->index].count++;
    bdev_submit(leg->bdev, &own->io);
}

/* Writing. */

static void write_to(struct mirror_leg *leg, bool with_super)
{
    struct ledger *ledger = &leg->mirror->ledger;
    uint64_t page = raid_page_bytes(ledger->super.block_size);
    uint64_t offset = with_super ? 0 : RAID_BITMAP_PAGE * page;
    bool durable =
        mirror_needs_barrier(with_super ? MIRROR_BARRIER_MEMBERS : MIRROR_BARRIER_INTENT);

    leg->gets_super = with_super;
    if (with_super)
        raid_put_super(leg->pages, ledger->super, leg->index, ledger->host);
    raid_put_bitmap(leg->pages, ledger->super.block_size, ledger->bits);
    send(leg, LEDGER_WRITE, durable ? BDEV_FUA : 0, offset, RAID_PAGES * page - offset);
}

/*
 * A new superblock goes only to the legs in sync, so no other leg is ever ahead of them. One that
 * is to be rebuilt gets a copy of a superblock that they all have.
 */
static void start_writing(struct mirror *mirror)
{
    struct ledger *ledger = &mirror->ledger;
    struct ledger_round *round = &ledger->rounds[LEDGER_WRITE];

    if (round->busy || ledger->is_closed)
        return;
    ledger->writes_super = ledger->super_is_behind || mirror_owes_commit(mirror);
    if (!ledger->writes_super && !ledger->bitmap_is_behind) {
        release(&round->waiting, 0);
        return;
    }
    begin_round(round);
    __atomic_fetch_or(&mirror->claimed, ledger->joining, __ATOMIC_SEQ_CST);

    unsigned masks = __atomic_load_n(&mirror->masks, __ATOMIC_SEQ_CST), live = masks & 0xff;
    if (ledger->writes_super) {
        ledger->super.generation++;
        ledger->super.in_sync = masks >> 8 | (ledger->joining & live);
        ledger->joining = 0;
        foreach_leg (index, masks >> 8)
            ledger->super.members[index].until = ledger->super.generation;
    }
    ledger->super_is_behind = ledger->bitmap_is_behind = false;
    change_states(mirror, REGION_WANTED, REGION_MARKING);
    foreach_leg (index, live) {
        struct mirror_leg *leg = mirror->legs[index];

        write_to(leg, ledger->writes_super ? masks >> 8 & BIT(index) : leg->needs_label);
    }
}

static void adopt_super(struct mirror *mirror)
{
    unsigned in_sync = mirror->ledger.super.in_sync, masks = load_acquire(&mirror->masks);

    __atomic_store_n(&mirror->claimed, in_sync, __ATOMIC_SEQ_CST);
    while (!__atomic_compare_exchange_n(&mirror->masks, &masks, masks | (masks & in_sync) << 8,
                                        false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        ;
}

static void arm_cleaner(struct ledger *ledger)
{
    if (!timer_is_set(&ledger->cleaner))
        timer_set(&ledger->cleaner, reactor_self->now + ticks_from_ns(CLEAN_PERIOD_NS));
}

/* After a failure, which is that of the last leg, it tries again only when it is asked again. */
static void end_writing(struct mirror *mirror)
{
    struct ledger *ledger = &mirror->ledger;
    struct ledger_round *round = &ledger->rounds[LEDGER_WRITE];
    int status = round->status;

    round->busy = false;
    change_states(mirror, REGION_MARKING, status ? REGION_WANTED : REGION_DIRTY);
    if (status) {
        ledger->bitmap_is_behind = true;
        ledger->super_is_behind |= ledger->writes_super;
    } else if (ledger->writes_super) {
        adopt_super(mirror);
    }
    foreach_leg (index, status ? 0 : mirror_live(mirror)) {
        struct mirror_leg *leg = mirror->legs[index];

        if (leg->gets_super) {
            leg->needs_label = leg->gets_super = false;
            ledger->super.members[index].since = ledger->super.generation;
        }
        ledger->bitmap_is_behind |= leg->needs_label;
    }
    arm_cleaner(ledger);
    release(&round->riding, status);
    if (!status || round->waiting)
        start_writing(mirror);
}

static void await_write(struct ledger_wait *wait)
{
    push(&wait->mirror->ledger.rounds[LEDGER_WRITE].waiting, wait);
    start_writing(wait->mirror);
}

static void want(struct mirror *mirror, unsigned region)
{
    if (mirror->states[region] == REGION_CLEANING) {
        set_state(mirror, region, REGION_DIRTY);
    } else if (mirror->states[region] == REGION_CLEAN) {
        set_state(mirror, region, REGION_WANTED);
        mirror->ledger.bitmap_is_behind = true;
    }
    store_relaxed(&mirror->touched[region], true);
}

static void on_asked(struct message *message)
{
    struct ledger_wait *wait = container_of(message, struct ledger_wait, message);
    struct mirror *mirror = wait->mirror;

    if (wait->region >= 0)
        want(mirror, wait->region);

    enum region_state state = wait->region < 0 ? REGION_WANTED : mirror->states[wait->region];
    if (state == REGION_DIRTY)
        wait->done(wait);
    else if (state == REGION_MARKING)
        push(&mirror->ledger.rounds[LEDGER_WRITE].riding, wait);
    else
        await_write(wait);
}

void ledger_ask(struct ledger_wait *wait)
{
    wait->message.run = on_asked;
    reactor_send(wait->mirror->home, &wait->message);
}

/* Cleaning. */

/* The marks are all that tells what an absent member has missed. */
static bool may_clean(const struct mirror *mirror)
{
    return !(members_of(&mirror->ledger.super) & ~mirror_live(mirror));
}

static void flush_legs(struct message *message)
{
    struct mirror *mirror = container_of(message, struct mirror, ledger.survey);

    mirror->ledger.flushed = mirror_live(mirror);
    if (!mirror_needs_barrier(mirror->ledger.purpose))
        end_cleaning(mirror);
    else
        foreach_leg (index, mirror->ledger.flushed)
            send(mirror->legs[index], LEDGER_FLUSH, 0, 0, 0);
}

static void survey(struct message *message)
{
    struct mirror *mirror = container_of(message, struct mirror, ledger.survey);
    unsigned next = reactor_self->index + 1;

    mirror_touch_active(mirror);
    message->run = next < reactor_count ? survey : flush_legs;
    reactor_send(next < reactor_count ? reactors[next] : mirror->home, message);
}

static void start_cleaning(struct mirror *mirror)
{
    struct ledger *ledger = &mirror->ledger;
    struct ledger_round *round = &ledger->rounds[LEDGER_FLUSH];
    bool any = false, possible = may_clean(mirror);

    if (round->busy)
        return;
    for (unsigned region = 0; possible && region < mirror->region_count; region++) {
        if (mirror->states[region] != REGION_DIRTY)
            continue;
        arm_cleaner(ledger);
        if (!load_relaxed(&mirror->unsynced[region]) &&
            (!__atomic_exchange_n(&mirror->touched[region], false, __ATOMIC_RELAXED) ||
             ledger->cleans_all)) {
            set_state(mirror, region, REGION_CLEANING);
            any = true;
        }
    }
    if (!any && !round->waiting)
        return;
    ledger->purpose = round->waiting ? ledger->next_purpose : MIRROR_BARRIER_CLEAN;
    begin_round(round);
    ledger->survey.run = survey;
    reactor_send(reactors[0], &ledger->survey);
}

static void end_cleaning(struct mirror *mirror)
{
    struct ledger *ledger = &mirror->ledger;
    struct ledger_round *round = &ledger->rounds[LEDGER_FLUSH];
    bool flushed = !round->status && may_clean(mirror) && ledger->flushed == mirror_live(mirror);

    round->busy = false;
    for (unsigned region = 0; region < mirror->region_count; region++) {
        if (mirror->states[region] != REGION_CLEANING)
            continue;

        bool is_clean = flushed && !load_relaxed(&mirror->touched[region]) &&
                        !load_relaxed(&mirror->unsynced[region]);
        set_state(mirror, region, is_clean ? REGION_CLEAN : REGION_DIRTY);
        ledger->bitmap_is_behind |= is_clean;
    }
    release(&round->riding, round->status);
    if (flushed)
        start_writing(mirror);
    if (round->waiting)
        start_cleaning(mirror);
}

static void on_cleaner(struct timer *timer)
{
    start_cleaning(container_of(timer, struct mirror, ledger.cleaner));
}

void ledger_init(struct mirror *mirror)
{
    struct ledger *ledger = &mirror->ledger;
    char buffer[HOST_ID_BYTES];

    strncpy(ledger->host, host_id(buffer), sizeof(ledger->host) - 1);
    ledger->watchdog.fire = watch;
    ledger->cleaner.fire = on_cleaner;
    for (unsigned region = 0; region < mirror->region_count; region++)
        if (mirror->unsynced[region])
            set_state(mirror, region, REGION_WANTED);
}

/* What other threads ask for. Each step runs on the home, and ends by joining a round. */

struct order {
    struct ledger_wait wait;
    struct event done;
    struct mirror_leg *leg;
    unsigned index;
    uuid_t id;
    struct raid_super super;
};

static void wake(struct ledger_wait *wait)
{
    event_signal(&container_of(wait, struct order, wait)->done);
}

static int carry_out(struct mirror *mirror, void (*step)(void *), struct order *order)
{
    CONTROL_UNLOCKED("its legs");

    order->wait = (struct ledger_wait){.mirror = mirror, -1, .done = wake};
    order->done = (struct event){0};
    reactor_call(mirror->home, step, order);
    reactor_await(&order->done);
    return order->wait.status;
}

static void commit(void *argument)
{
    struct order *order = argument;

    order->wait.mirror->ledger.super_is_behind = true;
    await_write(&order->wait);
}

int ledger_commit(struct mirror *mirror)
{
    return carry_out(mirror, commit, &(struct order){0});
}

static void set_member(void *argument)
{
    struct order *order = argument;
    struct mirror *mirror = order->wait.mirror;
    struct raid_member *member = &mirror->ledger.super.members[order->index];

    uuid_copy(member->id, order->id);
    member->since = member->until = 0;
    for (unsigned region = 0; order->leg && region < mirror->region_count; region++)
        want(mirror, region);
    commit(order);
}

static void go_live(void *argument)
{
    struct order *order = argument;
    struct mirror *mirror = order->wait.mirror;

    for (unsigned region = 0; region < mirror->region_count; region++)
        if (mirror->states[region] != REGION_CLEAN)
            store_relaxed(&mirror->unsynced[region], REGION_UNSYNCED);
    order->leg->needs_label = mirror->ledger.bitmap_is_behind = true;
    store_release(&mirror->legs[order->index], order->leg);
    __atomic_fetch_or(&mirror->masks, BIT(order->index), __ATOMIC_SEQ_CST);
    await_write(&order->wait);
}

/* No mark is cleared between the two steps, since the member is not live. */
int ledger_add(struct mirror_leg *leg, bool whole)
{
    struct order order = {.leg = leg, .index = leg->index};

    uuid_generate_random(order.id);
    return carry_out(leg->mirror, whole ? set_member : commit, &order)
               ?: carry_out(leg->mirror, go_live, &order);
}

int ledger_forget(struct mirror *mirror, unsigned index)
{
    return carry_out(mirror, set_member, &(struct order){.index = index});
}

static void flush(void *argument)
{
    struct order *order = argument;
    struct ledger *ledger = &order->wait.mirror->ledger;

    ledger->next_purpose = order->index;
    ledger->cleans_all = order->index == MIRROR_BARRIER_CLEAN;
    push(&ledger->rounds[LEDGER_FLUSH].waiting, &order->wait);
    start_cleaning(order->wait.mirror);
}

static void join(void *argument)
{
    struct order *order = argument;
    struct mirror *mirror = order->wait.mirror;

    mirror->ledger.joining = mirror_live(mirror);
    commit(order);
}

/* The second commit is the first that reaches the legs that have joined. */
int ledger_join(struct mirror *mirror)
{
    struct order order = {.index = MIRROR_BARRIER_JOIN};

    return carry_out(mirror, flush, &order) ?: carry_out(mirror, join, &order) ?: ledger_commit(mirror);
}

static void stop_if_idle(void *argument)
{
    struct order *order = argument;
    struct ledger *ledger = &order->wait.mirror->ledger;

    for (int activity = 0; activity < LEDGER_ACTIVITIES; activity++)
        if (ledger->rounds[activity].busy) {
            push(&ledger->rounds[activity].riding, &order->wait);
            return;
        }
    timer_cancel(&ledger->watchdog);
    timer_cancel(&ledger->cleaner);
    order->index = ledger->is_closed = true;
    wake(&order->wait);
}

/* With the second commit, each member's `since` rules out a copy of it made while the mirror ran.
 */
int ledger_close(struct mirror *mirror)
{
    struct order order = {.index = MIRROR_BARRIER_CLEAN};
    int rc = carry_out(mirror, flush, &order) ?: ledger_commit(mirror) ?: ledger_commit(mirror);

    for (order.index = false; !order.index;)
        carry_out(mirror, stop_if_idle, &order);
    return rc;
}

static void copy_super(void *argument)
{
    struct order *order = argument;

    order->super = order->wait.mirror->ledger.super;
}

struct raid_super ledger_super(struct mirror *mirror)
{
    struct order order = {.wait.mirror = mirror};

    reactor_call(mirror->home, copy_super, &order);
    return order.super;
}
