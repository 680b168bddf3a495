/* Every operation, between three rings of one client: operations MODE ADDRESS. */
#include "test.h"
#include <fcntl.h>
#include <sys/mman.h>

static vr_client *client;
static vr_ring *caller, *listener, *server;
static char address[256];
/* The two ends of one connection. */
static vr_connection near, far;

static bool is(const void *bytes, size_t len, const char *text)
{
    return len == strlen(text) && !memcmp(bytes, text, len);
}

static bool holds(vr_buf *buf, const char *text)
{
    return is(vr_buf_data(buf), (size_t)vr_buf_len(buf), text);
}

static vr_buf *copy(const char *text)
{
    vr_buf *buf;
    OK(vr_pool_copy(client, text, strlen(text), &buf));
    return buf;
}

static vr_op *with_header(vr_op *op, const char *text)
{
    op->header = text;
    op->header_len = strlen(text);
    return op;
}

/* Sends a call, and gives the request as the server sees it. */
static vr_completion *call(vr_buf *body, vr_buf *destination)
{
    vr_op *op = vr_ring_entry(caller);
    vr_op_call(op, near);
    with_header(op, "ask")->user_data = 42;
    op->body = body;
    op->destination = destination;
    CHECK(vr_ring_submit(caller) == 1);
    return EXPECT(server, VR_EVENT_REQUEST);
}

static void reply(vr_request request, const char *body)
{
    vr_op *op = vr_ring_entry(listener);
    vr_op_reply(op, request);
    with_header(op, "answer")->body = copy(body);
    EXPECT(listener, VR_EVENT_DONE);
}

static vr_connection knock(uint32_t flags)
{
    vr_op *op = vr_ring_entry(caller);
    vr_op_connect(op, address);
    with_header(op, "knock")->flags = flags;
    OK(vr_ring_submit(caller));
    vr_completion *incoming = EXPECT(listener, VR_EVENT_INCOMING);
    CHECK(incoming->more && is(incoming->header, incoming->header_len, "knock"));
    return incoming->connection;
}

static vr_completion *admit(vr_connection incoming)
{
    vr_op_accept(vr_ring_entry(listener), incoming);
    EXPECT(listener, VR_EVENT_CONNECTED);
    return EXPECT(caller, VR_EVENT_CONNECTED);
}

static void listen_reject_accept(const char *wanted)
{
    vr_op *op = vr_ring_entry(listener);
    vr_op_listen(op, wanted);
    op->flags = VR_OP_GROUP;
    snprintf(address, sizeof address, "%s", vr_completion_text(EXPECT(listener, VR_EVENT_LISTENING)));
    vr_op_receive(vr_ring_entry(server));
    OK(vr_ring_submit(server));

    vr_connection unwelcome = knock(0);
    vr_op_reject(op = vr_ring_entry(listener), unwelcome);
    with_header(op, "no");
    EXPECT(listener, VR_EVENT_DONE);
    vr_completion *rejected = EXPECT_ERROR(caller, VR_ERROR_REJECTED);
    CHECK(is(rejected->header, rejected->header_len, "no") && *vr_completion_text(rejected));

    near = admit(far = knock(0))->connection;
    vr_connection_info info;
    OK(vr_client_connection_info(client, near, &info, sizeof info));
    CHECK(!strncmp(info.transport, wanted, 3) && info.max_message == 1 << 20 && info.ece == -1);
}

static void calls_and_messages(void)
{
    vr_buf *kept, *sent;
    vr_completion *got = call(copy("question"), NULL);
    CHECK(got->connection == far && is(got->header, got->header_len, "ask"));
    CHECK(vr_client_is_cancelled(client, got->request) == 0);
    OK(vr_completion_take_body(got, &kept));
    reply(got->request, "because");
    got = EXPECT(caller, VR_EVENT_REPLY);
    CHECK(got->user_data == 42 && !got->more && got->value == 7);
    CHECK(is(got->body, got->body_len, "because") && is(got->header, got->header_len, "answer"));
    OK(vr_completion_take_sent(got, &sent));
    CHECK(holds(sent, "question") && holds(kept, "question"));
    OK(vr_buf_drop(sent));

    vr_op *op = vr_ring_entry(caller);
    vr_op_send(op, near);
    OK(vr_buf_truncate(kept, 5));
    op->body = kept;
    op->flags = VR_OP_RECEIPT | VR_OP_RECORD_TIMING;
    EXPECT(caller, VR_EVENT_DONE);
    got = EXPECT(server, VR_EVENT_MESSAGE);
    CHECK(is(got->body, got->body_len, "quest"));
    vr_timing timing;
    OK(vr_ring_timing(caller, &timing, sizeof timing));
    CHECK(timing.in_flight_ns > 0);
}

static void lists_and_destinations(void)
{
    vr_buf *shared = copy("abcdef"), *list, *part, *destination;
    OK(vr_buf_share(shared));
    OK(vr_shared_buf_slice(shared, 3, 3, &list));
    OK(vr_buf_push(list, copy("-xyz")));
    CHECK(vr_buf_len(list) == 7 && vr_shared_buf_into_buf(shared) == VR_ERROR_INVALID_INPUT);
    OK(vr_pool_alloc_reply(client, 4, &destination));
    vr_completion *got = call(list, destination);
    CHECK(is(got->body, got->body_len, "def-xyz"));
    reply(got->request, "into");

    got = EXPECT(caller, VR_EVENT_REPLY);
    OK(vr_completion_take_destination(got, &destination));
    OK(vr_completion_take_sent(got, &list));
    OK(vr_buf_pop(list, &part));
    CHECK(!got->body && holds(destination, "into") && holds(part, "-xyz"));
    CHECK(!vr_buf_drop(list) && !vr_shared_buf_into_buf(shared));
    CHECK(!vr_buf_drop(shared) && !vr_buf_drop(part) && !vr_buf_drop(destination));
}

/* Whichever one buffer a completion holds, advancing drops it there and then. */
static void advancing_drops(void)
{
    vr_ring_advance(caller), vr_ring_advance(listener);
    CHECK(vr_pool_in_use(client) == 0);
    for (int is_destination = 0; is_destination < 2; is_destination++) {
        vr_buf *buf = copy("held");
        vr_request request = (is_destination ? call(NULL, buf) : call(buf, NULL))->request;
        vr_op_reply(vr_ring_entry(listener), request);
        EXPECT(listener, VR_EVENT_DONE);
        vr_completion *got = EXPECT(caller, VR_EVENT_REPLY);
        CHECK(!got->body && !*vr_completion_text(got) && vr_pool_in_use(client) > 0);
        CHECK(!vr_ring_advance(caller) && vr_pool_in_use(client) == 0);
    }
}

/* A server that answers a batch advances past each request before it submits any reply. */
static void headers_are_passed_on_in_batches(void)
{
    static const char *const headers[] = {"one", "a second", "and a third"};
    vr_completion *got;
    vr_op *op;
    vr_ring_advance(server);
    for (int batch = 1; batch <= 3; batch++) {
        for (int n = 0; n < batch; n++) {
            vr_op_call(op = vr_ring_entry(caller), near);
            with_header(op, headers[n])->user_data = (uint64_t)n;
            op->body = n == 1 ? NULL : copy("body");
        }
        OK(vr_ring_submit(caller));
        /* One entry is got early, and stays unprepared or a nop through the advances. */
        vr_op *spare = vr_ring_entry(server);
        if (batch == 3)
            vr_op_nop(spare);
        for (int answered = 0; answered < batch; vr_ring_advance(server)) {
            OK(vr_ring_wait_for(server, 60 * SECOND, &got));
            if (got->event != VR_EVENT_REQUEST)
                continue;
            vr_op_reply(op = ++answered == (batch == 1 ? 1 : 2) ? spare : vr_ring_entry(server), got->request);
            op->header = (const char *)got->header + 1, op->header_len = got->header_len - 1;
            if (got->body)
                OK(vr_completion_take_body(got, &op->body));
        }
        CHECK(vr_ring_submit(server) == batch);
        for (int n = 0; n < batch; n++) {
            got = EXPECT(caller, VR_EVENT_REPLY);
            CHECK(is(got->header, got->header_len, headers[got->user_data] + 1));
        }
    }
    while (vr_ring_in_flight(server) > 1)
        EXPECT(server, VR_EVENT_DONE);
}

/* With a reply prepared, a peek stops at what the ring holds, but only once. */
static void peeking_goes_on_while_replies_are_prepared(void)
{
    vr_completion *got = call(NULL, NULL);
    vr_op_reply(vr_ring_entry(server), got->request);
    OK(vr_ring_advance(server));
    CHECK(vr_ring_peek(server, &got) == VR_ERROR_EMPTY);
    vr_op_call(vr_ring_entry(caller), near);
    OK(vr_ring_submit(caller));
    for (uint64_t end = now(CLOCK_MONOTONIC) + 60 * SECOND; vr_ring_peek(server, &got) < 0;)
        CHECK(now(CLOCK_MONOTONIC) < end);
    CHECK(got->event == VR_EVENT_REQUEST);
    vr_op_reply(vr_ring_entry(server), got->request);
    for (int nth = 0; nth < 2; nth++) {
        EXPECT(server, VR_EVENT_DONE);
        EXPECT(caller, VR_EVENT_REPLY);
    }
}

static void fan_out(void)
{
    vr_connection replicas[] = {VR_CONNECTION_NONE + 12345, near};
    vr_op_fan_out(vr_ring_entry(caller), replicas, 2, 1);
    CHECK(EXPECT_ERROR(caller, VR_ERROR_UNKNOWN_CONNECTION)->more);
    reply(EXPECT(server, VR_EVENT_REQUEST)->request, "stored");
    CHECK(EXPECT(caller, VR_EVENT_REPLY)->more);
    vr_completion *quorum = EXPECT(caller, VR_EVENT_QUORUM);
    CHECK(quorum->replied == 2 && quorum->failed == 1 && !quorum->more);
}

static void one_sided(void)
{
    vr_buf *buf;
    vr_region *region, *again;
    uint64_t handle, read_only;
    char text[4];
    vr_op_expose(vr_ring_entry(listener), far, copy("........word...."), VR_RIGHTS_ALL);
    OK(vr_completion_take_region(EXPECT(listener, VR_EVENT_EXPOSED), &region));
    OK(vr_region_handle(region, &handle));
    CHECK(vr_region_size(region) == 16 && !vr_region_atomic(region, 3));

    /* The peer knows a region only from the message that brings its handle. */
    vr_op_send(vr_ring_entry(listener), far);
    EXPECT(listener, VR_EVENT_DONE);
    EXPECT(server, VR_EVENT_MESSAGE);

    vr_op_write(vr_ring_entry(caller), near, handle, 8, copy("WO"));
    EXPECT(caller, VR_EVENT_DONE);
    OK(vr_region_read_at(region, 8, text, 4));
    CHECK(is(text, 4, "WOrd"));
    OK(vr_region_write_at(region, 12, "tail", 4));
    vr_op_read(vr_ring_entry(caller), near, handle, 10, copy("______"));
    OK(vr_completion_take_destination(EXPECT(caller, VR_EVENT_DONE), &buf));
    CHECK(holds(buf, "rdtail") && !vr_buf_drop(buf));

    __atomic_store_n(vr_region_atomic(region, 0), 5, __ATOMIC_SEQ_CST);
    vr_op_fetch_add(vr_ring_entry(caller), near, handle, 0, 2);
    CHECK(EXPECT(caller, VR_EVENT_VALUE)->value == 5);
    vr_op_compare_swap(vr_ring_entry(caller), near, handle, 0, 7, 9);
    CHECK(EXPECT(caller, VR_EVENT_VALUE)->value == 7);
    CHECK(__atomic_load_n(vr_region_atomic(region, 0), __ATOMIC_SEQ_CST) == 9);

    vr_op_expose_again(vr_ring_entry(listener), VR_CONNECTION_LOCAL, region, VR_RIGHTS_READ);
    OK(vr_completion_take_region(EXPECT(listener, VR_EVENT_EXPOSED), &again));
    OK(vr_region_handle(again, &read_only));
    vr_op_fetch_add(vr_ring_entry(caller), VR_CONNECTION_LOCAL, read_only, 0, 1);
    EXPECT_ERROR(caller, VR_ERROR_ACCESS_DENIED);
    vr_op_revoke(vr_ring_entry(listener), again);
    CHECK(!EXPECT(listener, VR_EVENT_DONE)->body);
    vr_op_revoke(vr_ring_entry(listener), region);
    CHECK(EXPECT(listener, VR_EVENT_DONE)->body_len == 16);
    CHECK(vr_region_drop(region) == VR_ERROR_BAD_HANDLE);
}

static void added_memory(void)
{
    vr_memory *memory;
    vr_buf *from, *into;
    char text[4];
    int memfd = memfd_create("guest", MFD_ALLOW_SEALING | MFD_CLOEXEC);
    CHECK(!ftruncate(memfd, 8192) && !fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK));
    CHECK(pwrite(memfd, "page", 4, 100) == 4);
    vr_op_add_memory(vr_ring_entry(caller), memfd);
    OK(vr_completion_take_memory(EXPECT(caller, VR_EVENT_MEMORY_ADDED), &memory));
    CHECK(vr_memory_size(memory) == 8192);
    CHECK(vr_memory_slice(memory, 8190, 4, &from) == VR_ERROR_OUT_OF_RANGE);
    OK(vr_memory_slice(memory, 100, 4, &from));
    OK(vr_memory_slice(memory, 5000, 4, &into));
    vr_completion *got = call(from, into);
    CHECK(is(got->body, got->body_len, "page"));
    reply(got->request, "back");
    EXPECT(caller, VR_EVENT_REPLY);
    CHECK(pread(memfd, text, 4, 5000) == 4 && is(text, 4, "back"));
    vr_op_remove_memory(vr_ring_entry(caller), memory);
    EXPECT(caller, VR_EVENT_DONE);
    CHECK(!vr_memory_drop(memory) && !close(memfd));
}

static void cancels_and_timeouts(void)
{
    call(NULL, NULL);
    vr_op_cancel(vr_ring_entry(caller), 42);
    CHECK(EXPECT_ERROR(caller, VR_ERROR_CANCELLED)->outcome_unknown);
    CHECK(EXPECT(caller, VR_EVENT_VALUE)->value == 1);

    call(NULL, NULL);
    vr_op_cancel_all_on(vr_ring_entry(listener), near);
    CHECK(EXPECT(listener, VR_EVENT_VALUE)->value == 1);
    EXPECT_ERROR(caller, VR_ERROR_CANCELLED);

    vr_op *op = vr_ring_entry(caller);
    vr_op_receive_from(op, near);
    op->timeout_ns = 5 * MILLISECOND;
    EXPECT_ERROR(caller, VR_ERROR_TIMED_OUT);
}

static void close_and_shut_down(void)
{
    char json[8192];
    int64_t len = vr_client_stats(client, json, sizeof json);
    CHECK(len == (int64_t)strlen(json) && strstr(json, "\"name\":\"from C\""));
    CHECK(vr_client_stats(client, json, 5) > 5 && !strcmp(json, "{\"re"));

    vr_op_close(vr_ring_entry(caller), near);
    EXPECT(caller, VR_EVENT_DONE);
    vr_completion *gone = EXPECT(server, VR_EVENT_DISCONNECTED);
    CHECK(gone->connection == far && gone->reason == VR_ERROR_CLOSED);

    vr_completion *lasting = admit(knock(VR_OP_RECONNECT));
    CHECK(lasting->more);
    vr_ring *closer = new_ring(client);
    vr_op_shutdown(vr_ring_entry(closer));
    EXPECT(closer, VR_EVENT_DONE);
    CHECK(!next(listener)->more && vr_ring_in_flight(listener) == 0 && !vr_ring_drop(closer));
}

static void flow_control(void)
{
    vr_completion *got = call(NULL, NULL);
    vr_request outer = got->request;
    CHECK(vr_completion_level(got) == 0);

    vr_op *op = vr_ring_entry(listener);
    vr_op_alloc(op, 5);
    vr_op_within(op, outer);
    vr_buf *body;
    OK(vr_completion_take_body(EXPECT(listener, VR_EVENT_DONE), &body));
    CHECK(vr_buf_len(body) == 5);
    vr_op_send(op = vr_ring_entry(listener), near);
    vr_op_within(op, outer);
    op->body = body;
    EXPECT(listener, VR_EVENT_DONE);
    int level = vr_completion_level(EXPECT(server, VR_EVENT_MESSAGE));
    CHECK(level == 1);
    vr_op_send(op = vr_ring_entry(listener), near);
    vr_op_within_level(op, (uint8_t)level);
    EXPECT(listener, VR_EVENT_DONE);
    CHECK(vr_completion_level(EXPECT(server, VR_EVENT_MESSAGE)) == 2);

    vr_op_fail(op = vr_ring_entry(listener), outer);
    with_header(op, "no");
    EXPECT(listener, VR_EVENT_DONE);
    got = EXPECT_ERROR(caller, VR_ERROR_REJECTED);
    CHECK(is(got->header, got->header_len, "no") && got->outcome_unknown);

    /* A reply that never becomes an operation fails its call too. */
    vr_request request = call(NULL, NULL)->request;
    vr_op_reply(op = vr_ring_entry(listener), request);
    op->body = body;
    EXPECT_ERROR(listener, VR_ERROR_BAD_HANDLE);
    EXPECT_ERROR(caller, VR_ERROR_INVALID_INPUT);

    vr_op_alloc_reply(vr_ring_entry(listener), 1 << 30);
    EXPECT_ERROR(listener, VR_ERROR_TOO_LARGE);

    vr_connection both[] = {near, near};
    vr_op_fan_out(op = vr_ring_entry(caller), both, 2, 1);
    op->flags = VR_OP_EVERY_REPLICA;
    OK(vr_ring_submit(caller));
    for (int nth = 0; nth < 2; nth++) {
        reply(EXPECT(server, VR_EVENT_REQUEST)->request, "done");
        CHECK(EXPECT(caller, VR_EVENT_REPLY)->more);
        got = EXPECT(caller, VR_EVENT_QUORUM);
        CHECK(got->more == (nth == 0) && got->replied == (nth == 0 ? 1u : 3u));
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    vr_config config = small_config();
    config.name = "from C";
    client = attach(argv[1], &config);
    caller = new_ring(client), listener = new_ring(client), server = new_ring(client);
    vr_op_nop(vr_ring_entry(caller));
    EXPECT(caller, VR_EVENT_DONE);
    listen_reject_accept(argv[2]);
    calls_and_messages();
    lists_and_destinations();
    advancing_drops();
    headers_are_passed_on_in_batches();
    peeking_goes_on_while_replies_are_prepared();
    fan_out();
    flow_control();
    one_sided();
    added_memory();
    cancels_and_timeouts();
    close_and_shut_down();
    CHECK(!vr_ring_drop(caller) && !vr_ring_drop(listener) && !vr_ring_drop(server));
    CHECK(vr_pool_in_use(client) == 0 && vr_pool_has_huge_pages(client) == 0);
    OK(vr_client_drop(client));
    return 0;
}
