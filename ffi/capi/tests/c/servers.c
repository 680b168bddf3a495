/* Servers, channels, batches and wakers, and what operators see: servers MODE ADDRESS. */
#include "test.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

static vr_client *client;
static vr_shared_ring *shared;
static vr_waker *waker;
static sem_t started, released;

static bool says(const vr_completion *completion, const char *text)
{
    return completion->header_len == strlen(text) && !memcmp(completion->header, text, strlen(text));
}

static vr_client *serving;

static const char *handle(vr_completion *request, vr_reply *reply, void *argument)
{
    CHECK(argument == &started && reply->header_room >= VR_MAX_HEADER && !reply->header_len);
    if (request->body)
        OK(vr_completion_take_body(request, &reply->body));
    if (request->event == VR_EVENT_MESSAGE) {
        volatile char block[4 << 20];
        block[0] = (char)vr_client_is_cancelled(serving, request->request);
        CHECK(!block[0] && !sem_post(&started));
    }
    if (says(request, "fail"))
        return "as you wish";
    if (says(request, "hold"))
        CHECK(!sem_post(&started) && !sem_wait(&released));
    int64_t deadline = vr_completion_deadline_ns(request);
    memcpy(reply->header, &deadline, sizeof deadline);
    reply->header_len = says(request, "overrun") ? reply->header_room + 1 : sizeof deadline;
    return NULL;
}

static vr_buf *copy(const char *text)
{
    vr_buf *buf;
    OK(vr_pool_copy(client, text, strlen(text), &buf));
    return buf;
}

static vr_completion *call(vr_channel *channel, const char *header, uint64_t timeout)
{
    vr_completion *reply;
    OK(vr_channel_call(channel, header, strlen(header), copy("body"), timeout, &reply));
    return reply;
}

static void fails(vr_completion *completion, int result, const char *text)
{
    CHECK(completion->result == result && strstr(vr_completion_text(completion), text));
    OK(vr_completion_drop(completion));
}

static void calls(vr_channel *channel)
{
    uint64_t before = now(CLOCK_MONOTONIC);
    vr_completion *reply = call(channel, "", 60 * SECOND);
    CHECK(reply->result == 0 && reply->body_len == 4 && !memcmp(reply->body, "body", 4));
    uint64_t deadline = *(const uint64_t *)reply->header - 60 * SECOND;
    CHECK(before <= deadline && deadline <= now(CLOCK_MONOTONIC) && !vr_completion_drop(reply));
    reply = call(channel, "", 0);
    CHECK(*(const uint64_t *)reply->header == 0 && !vr_completion_drop(reply));
    fails(call(channel, "fail", 0), VR_ERROR_REJECTED, "as you wish");
    fails(call(channel, "overrun", 0), VR_ERROR_REJECTED, "outside its room");
    reply = call(channel, "fail", 0);
    CHECK(says(reply, "as you wish") && !vr_completion_drop(reply));

    vr_channel *nowhere;
    vr_buf *sent;
    OK(vr_channel_new(shared, "shm://nobody", &nowhere));
    reply = call(nowhere, "", MILLISECOND);
    CHECK(reply->result == VR_ERROR_TIMED_OUT && !vr_completion_take_sent(reply, &sent));
    CHECK(!memcmp(vr_buf_data(sent), "body", 4) && !vr_buf_drop(sent));
    CHECK(!vr_completion_drop(reply) && !vr_channel_drop(nowhere));
}

static void *wait_for_wake_ups(void *unused)
{
    vr_op op;
    vr_completion *end;
    vr_op_wakeups(&op), op.user_data = 7, (void)unused;
    OK(vr_shared_ring_run(shared, &op, &end));
    return end;
}

static void a_cancel_from_another_thread(void)
{
    pthread_t waiter;
    vr_completion *cancel;
    vr_op op;
    void *end;
    CHECK(!pthread_create(&waiter, NULL, wait_for_wake_ups, NULL));
    uint64_t began = now(CLOCK_MONOTONIC);
    for (uint64_t count = 0; !count; vr_completion_drop(cancel)) {
        vr_op_cancel(&op, 7);
        CHECK(!vr_shared_ring_run(shared, &op, &cancel) && now(CLOCK_MONOTONIC) < began + 60 * SECOND);
        count = cancel->value;
    }
    CHECK(!pthread_join(waiter, &end));
    fails(end, VR_ERROR_CANCELLED, "");
}

static void a_batch(vr_connection connection)
{
    enum { OPS = 40, UNPREPARED = 7, BAD_REPLY = 9 };
    vr_op ops[OPS];
    vr_completion *ends[OPS];
    vr_buf *body = copy("0123456789012345678901234567890123456789");
    CHECK(!vr_buf_share(body) && !vr_buf_share(body));
    memset(ops, 0, sizeof ops);
    for (size_t each = 0; each < OPS; each++) {
        if (each != UNPREPARED)
            vr_op_call(&ops[each], connection);
        if (each == BAD_REPLY)
            vr_op_reply(&ops[each], (vr_request){{1, 2, 3}}), ops[each].flags = 1u << 30;
        ops[each].user_data = each;
        OK(vr_shared_buf_slice(body, 0, each + 1, &ops[each].body));
    }
    CHECK(vr_shared_ring_run_all(shared, ops, OPS, NULL) == VR_ERROR_INVALID_INPUT);
    OK(vr_shared_ring_run_all(shared, ops, OPS, ends));
    for (size_t each = 0; each < OPS; each++) {
        bool is_bad = each == UNPREPARED || each == BAD_REPLY;
        CHECK(ends[each]->user_data == each && ends[each]->body_len == (is_bad ? 0 : each + 1));
        CHECK(ends[each]->result == (is_bad ? VR_ERROR_INVALID_INPUT : 0));
        OK(vr_completion_drop(ends[each]));
    }
    CHECK(!vr_buf_drop(body) && !vr_shared_ring_run_all(shared, NULL, 0, NULL));
}

static void *hold(void *channel)
{
    return call(channel, "hold", 0);
}

static void *shut_down(void *server)
{
    OK(vr_server_shutdown(server, 60 * SECOND));
    return NULL;
}

/* A call that has been received is finished, and a later one is not sent. */
static void a_drain(vr_server *server, vr_channel *channel, vr_connection connection)
{
    pthread_t caller, stopper;
    vr_completion *reply;
    vr_op op;
    CHECK(!pthread_create(&caller, NULL, hold, channel) && !sem_wait(&started));
    CHECK(!pthread_create(&stopper, NULL, shut_down, server));
    for (bool is_draining = false; !is_draining; vr_completion_drop(reply)) {
        vr_op_call(&op, connection);
        OK(vr_shared_ring_run(shared, &op, &reply));
        is_draining = reply->result < 0;
        CHECK(!reply->outcome_unknown);
    }
    void *held;
    CHECK(!sem_post(&released) && !pthread_join(caller, &held) && !pthread_join(stopper, NULL));
    CHECK(((vr_completion *)held)->result == 0 && !vr_completion_drop(held));
    CHECK(vr_server_shutdown(server, 0) == VR_ERROR_BAD_HANDLE && !*vr_server_addresses(server));
}

static void wake(int number)
{
    (void)number;
    vr_waker_wake(waker);
}

static void a_waker(void)
{
    vr_ring *ring = new_ring(client);
    OK(vr_ring_waker(ring, &waker));
    vr_op_wakeups(vr_ring_entry(ring));
    CHECK(signal(SIGALRM, wake) != SIG_ERR);
    for (int each = 0; each < 3; each++) {
        ualarm(5000, 0);
        CHECK(EXPECT(ring, VR_EVENT_DONE)->more);
    }
    CHECK(!vr_ring_drop(ring) && !vr_waker_wake(waker) && !vr_waker_drop(waker));
    CHECK(vr_waker_wake(waker) == VR_ERROR_BAD_HANDLE);
}

static void a_message(vr_connection connection)
{
    vr_op op;
    vr_completion *end;
    vr_op_send(&op, connection);
    CHECK(!vr_shared_ring_run(shared, &op, &end) && !vr_completion_drop(end) && !sem_wait(&started));
}

static void a_second_server(vr_shared_ring *ring)
{
    vr_server *second;
    OK(vr_server_start(ring, "tcp://127.0.0.1:0", 1, handle, &started, &second));
    for (uint64_t began = now(CLOCK_MONOTONIC); !vr_server_check(second); usleep(1000))
        CHECK(now(CLOCK_MONOTONIC) < began + 60 * SECOND);
    CHECK(strstr(vr_last_error(), "has a receive already"));
    CHECK(vr_server_shutdown(second, 0) == VR_ERROR_INVALID_INPUT);
}

static void metrics(void)
{
    static char text[1 << 16];
    vr_context *context;
    vr_runtime *runtime;
    int64_t len = vr_client_prometheus(client, text, sizeof text);
    CHECK(len == (int64_t)strlen(text) && strstr(text, "name=\"two\\\\nlines\"} "));
    CHECK(strstr(text, "\nverbring_connection_sent_messages_total{"));
    CHECK(vr_client_prometheus(client, text, 8) > 8 && !strcmp(text, "# HELP "));
    CHECK(!vr_context_new(NULL, &context) && !vr_runtime_start(NULL, &runtime));
    CHECK(vr_context_prometheus(context, text, sizeof text) > 0 && strstr(text, "clients{reactor=\"0\"} 0"));
    CHECK(vr_runtime_prometheus(runtime, text, sizeof text) > 0 && strstr(text, "clients{reactor=\"0\"} 0"));
    CHECK(!vr_context_drop(context) && !vr_runtime_drop(runtime));
}

int main(int argc, char **argv)
{
    vr_config config;
    vr_server *server;
    vr_channel *channel;
    vr_connection connection;
    char address[256];
    CHECK(argc == 3 && !sem_init(&started, 0, 0) && !sem_init(&released, 0, 0));
    OK(vr_config_small(&config, sizeof config));
    config.name = "two\nlines";
    config.ring_depth = 16;
    config.handshake_timeout_ns = config.keepalive_ns = 120 * SECOND;
    serving = attach(argv[1], &config);
    vr_shared_ring *serving_ring;
    client = attach(argv[1], &config);
    CHECK(!vr_shared_ring_new(client, &shared) && !vr_shared_ring_new(serving, &serving_ring));
    CHECK(vr_server_start(serving_ring, argv[2], 2, NULL, NULL, &server) == VR_ERROR_INVALID_INPUT);
    OK(vr_server_start(serving_ring, argv[2], 2, handle, &started, &server));
    snprintf(address, sizeof address, "%s", vr_server_addresses(server));
    OK(vr_channel_new(shared, address, &channel));

    calls(channel);
    a_cancel_from_another_thread();
    OK(vr_channel_connect(channel, 0, &connection));
    a_batch(connection);
    a_message(connection);
    a_second_server(serving_ring);
    OK(vr_server_check(server));
    metrics();
    a_drain(server, channel, connection);
    fails(call(channel, "", 50 * MILLISECOND), VR_ERROR_TIMED_OUT, address);
    a_waker();

    CHECK(vr_pool_in_use(client) == 0 && !vr_channel_drop(channel));
    CHECK(!vr_shared_ring_drop(shared) && !vr_shared_ring_drop(serving_ring));
    CHECK(!vr_client_drop(client) && !vr_client_drop(serving));
    return 0;
}
