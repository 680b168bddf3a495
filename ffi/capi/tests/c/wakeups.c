/* Calls with random pauses through epoll never stall: wakeups MODE level|edge CALLS ECHO_ADDRESS.
 * MODE may also be `context`. The loop sleeps with no timeout, and keepalives are minutes away, so
 * a lost wake-up is a hang. With 0 calls, it checks instead that a connected client with default
 * timers uses under 1% of a core. `wakeups serve ADDRESS` is an echo server with no timers. */
#include "test.h"
#include <sys/epoll.h>

static vr_context *context;
static vr_client *client;
static vr_ring *ring;
static vr_connection connection;
static int poller;
static uint64_t started, answered, sleeps;

/* Mostly none, often about as long as a reply takes, and seldom enough for the peer to sleep. */
static void pause_at_random(void)
{
    long dice = random() % 1024;
    if (dice == 0)
        usleep(600 + (unsigned)random() % 400);
    else if (dice < 256)
        for (uint64_t end = now(CLOCK_MONOTONIC) + (uint64_t)random() % 40000; now(CLOCK_MONOTONIC) < end;)
            ;
}

static void reap(void)
{
    vr_completion *got;
    while (context && vr_context_poll(context) == 1)
        ;
    while (vr_ring_peek(ring, &got) == 0) {
        CHECK(got->result == 0);
        if (got->event == VR_EVENT_CONNECTED) {
            connection = got->connection;
        } else {
            CHECK(got->header_len == 8 && !memcmp(got->header, &got->user_data, 8));
            answered++;
        }
        OK(vr_ring_advance(ring));
    }
}

/* Sleeps, unless there is something to reap. */
static void rest(int timeout)
{
    struct epoll_event event;
    pause_at_random();
    if (vr_ring_arm(ring) == 1 && (!context || vr_context_arm(context) == 1)) {
        pause_at_random();
        OK(epoll_wait(poller, &event, 1, timeout));
        sleeps++;
    }
}

static void watch(int fd, const char *trigger)
{
    struct epoll_event event = {.events = strcmp(trigger, "edge") ? EPOLLIN : EPOLLIN | EPOLLET};
    OK(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event));
}

static void make_calls(uint64_t calls)
{
    while (answered < calls) {
        /* Only once all are answered, so that no later call can rescue an earlier one. */
        long burst = started == answered ? 1 + random() % (1 << random() % 7) : 0;
        for (; burst > 0 && started < calls; burst--) {
            vr_op *op = vr_ring_entry(ring);
            vr_op_call(op, connection);
            op->user_data = ++started;
            op->header = &op->user_data;
            op->header_len = 8;
        }
        OK(vr_ring_submit(ring));
        rest(-1);
        reap();
    }
    CHECK(sleeps > 0);
    printf("%lu calls, %lu sleeps\n", answered, sleeps);
}

static void stay_idle(void)
{
    uint64_t start = now(CLOCK_MONOTONIC), used = now(CLOCK_PROCESS_CPUTIME_ID), spent;
    while ((spent = now(CLOCK_MONOTONIC) - start) < 2 * SECOND) {
        rest((int)(2001 - spent / MILLISECOND));
        reap();
    }
    double percent = 100.0 * (double)(now(CLOCK_PROCESS_CPUTIME_ID) - used) / (double)spent;
    printf("idle at %.3f%% of a core\n", percent);
    CHECK(percent < 1);
}

static vr_config without_timers(void)
{
    vr_config config = small_config();
    config.keepalive_ns = config.grace_ns = config.handshake_timeout_ns = 600 * SECOND;
    config.idle = VR_IDLE_SLEEP;
    return config;
}

static void serve(const char *address)
{
    vr_config config = without_timers();
    ring = new_ring(attach("embedded", &config));
    vr_op_listen(vr_ring_entry(ring), address);
    printf("listening on %s\n", vr_completion_text(EXPECT(ring, VR_EVENT_LISTENING)));
    fflush(stdout);
    vr_op_receive(vr_ring_entry(ring));
    for (vr_completion *got; vr_ring_submit(ring) >= 0;) {
        CHECK(!vr_ring_advance(ring) && !vr_ring_wait(ring, &got));
        if (got->event == VR_EVENT_INCOMING)
            vr_op_accept(vr_ring_entry(ring), got->connection);
        if (got->event == VR_EVENT_REQUEST) {
            vr_op *op = vr_ring_entry(ring);
            vr_op_reply(op, got->request);
            op->header = got->header;
            op->header_len = got->header_len;
        }
    }
}

int main(int argc, char **argv)
{
    if (argc == 3 && !strcmp(argv[1], "serve"))
        serve(argv[2]);
    CHECK(argc == 5);
    uint64_t calls = strtoull(argv[3], NULL, 10);
    vr_config config = calls > 0 ? without_timers() : small_config();
    poller = epoll_create1(EPOLL_CLOEXEC);
    if (strcmp(argv[1], "context")) {
        client = attach(argv[1], &config);
    } else {
        OK(vr_context_new(NULL, &context));
        OK(vr_context_attach(context, &config, &client));
        watch(vr_context_fd(context), argv[2]);
    }
    ring = new_ring(client);
    watch(vr_ring_fd(ring), argv[2]);
    vr_op_connect(vr_ring_entry(ring), argv[4]);
    OK(vr_ring_submit(ring));
    for (; !connection; reap())
        rest(-1);
    if (calls > 0)
        make_calls(calls);
    else
        stay_idle();
    return 0;
}
