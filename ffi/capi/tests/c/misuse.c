/* A caller's mistakes give an error and a line, and lose nothing. */
#include "test.h"

#define FAILS(call, code, words) CHECK((call) == (code) && strstr(vr_last_error(), words))
#define BAD(call) FAILS(call, VR_ERROR_BAD_HANDLE, "null, dropped or given away")
#define INVALID(call, words) FAILS(call, VR_ERROR_INVALID_INPUT, words)

static vr_client *client;
static vr_ring *ring;

static void option_structs(void)
{
    struct {
        vr_config known;
        uint64_t later;
    } newer = {.later = 1};
    OK(vr_config_default(&newer.known, sizeof newer));
    CHECK(newer.known.size == sizeof newer && newer.later == 0);
    CHECK(vr_config_footprint(&newer.known) == vr_config_footprint(NULL));
    newer.later = 1;
    INVALID(vr_config_footprint(&newer.known), "upgrade");

    vr_config config = {0};
    INVALID(vr_config_footprint(&config), "size is given as 0");
    INVALID(vr_config_default(NULL, sizeof config), "null");
    config = small_config(), config.ring_depth = 0;
    INVALID(vr_client_attach(VR_MODE_THREAD, NULL, &config, &client), "ring_depth");
    config = small_config(), config.idle = 9;
    INVALID(vr_config_footprint(&config), "idle");
    config = small_config(), config.type_of_service = 256;
    INVALID(vr_config_footprint(&config), "type_of_service");
    config = small_config(), config.name = "\xff";
    INVALID(vr_config_footprint(&config), "UTF-8");
    INVALID(vr_client_attach(7, NULL, NULL, &client), "mode");
    INVALID(vr_client_attach(VR_MODE_DAEMON, NULL, NULL, &client), "socket");
    INVALID(vr_client_attach(VR_MODE_THREAD, NULL, NULL, NULL), "output");
}

static void handles(void)
{
    vr_buf *buf, *other;
    vr_completion *completion;
    BAD(vr_ring_submit(NULL));
    BAD(vr_ring_submit((vr_ring *)client));
    BAD(vr_ring_submit((vr_ring *)&completion));
    BAD(vr_context_stop_loop(NULL));
    BAD(vr_completion_take_body(NULL, &buf));
    CHECK(!vr_ring_entry(NULL) && !vr_buf_data(NULL) && !*vr_completion_text(NULL));
    vr_op_nop(NULL);

    OK(vr_pool_alloc(client, 1, &buf));
    INVALID(vr_buf_push(buf, buf), "itself");
    OK(vr_buf_drop(buf));
    OK(vr_pool_alloc(client, 1, &other));
    BAD(vr_buf_drop(buf));
    OK(vr_buf_drop(other));
    FAILS(vr_pool_alloc(client, SIZE_MAX, &buf), VR_ERROR_TOO_LARGE, "send_bytes");

    vr_ring *gone = new_ring(client);
    vr_op_nop(vr_ring_entry(gone));
    completion = EXPECT(gone, VR_EVENT_DONE);
    INVALID(vr_completion_drop(completion), "vr_ring_advance");
    INVALID(vr_completion_take_body(completion, &buf), "no body");
    OK(vr_ring_drop(gone));
    BAD(vr_ring_drop(gone));
    BAD(vr_completion_take_body(completion, &buf));

    CHECK(vr_ring_peek(ring, &completion) == VR_ERROR_EMPTY);
    CHECK(vr_ring_wait_for(ring, MILLISECOND, &completion) == VR_ERROR_EMPTY);
    INVALID(vr_ring_wait(ring, &completion), "submit one");
    INVALID(vr_ring_advance(ring), "peek or wait");
}

static vr_op *call_with_body(void)
{
    vr_op *op = vr_ring_entry(ring);
    vr_op_call(op, VR_CONNECTION_NONE);
    op->user_data = 9;
    OK(vr_pool_alloc(client, 100, &op->body));
    return op;
}

static void expect_body_back(int code, const char *words)
{
    vr_buf *sent;
    vr_completion *failed = EXPECT_ERROR(ring, code);
    CHECK(failed->user_data == 9 && !failed->outcome_unknown);
    CHECK(strstr(vr_completion_text(failed), words));
    OK(vr_completion_take_sent(failed, &sent));
    CHECK(vr_buf_len(sent) == 100 && !vr_buf_drop(sent));
}

static void entries(void)
{
    static const char long_header[VR_MAX_HEADER + 1];
    call_with_body()->flags = 1 << 20;
    expect_body_back(VR_ERROR_INVALID_INPUT, "flag");
    call_with_body()->reserved[2] = 1;
    expect_body_back(VR_ERROR_INVALID_INPUT, "reserved");
    call_with_body()->header_len = 1;
    expect_body_back(VR_ERROR_INVALID_INPUT, "header is null");
    vr_op *op = call_with_body();
    op->header = long_header, op->header_len = sizeof long_header;
    expect_body_back(VR_ERROR_TOO_LARGE, "limit of 64");
    op = call_with_body(), op->destination = op->body;
    expect_body_back(VR_ERROR_BAD_HANDLE, "vr_buf");

    vr_buf *given = call_with_body()->body;
    expect_body_back(VR_ERROR_UNKNOWN_CONNECTION, "connection");
    vr_op_send(op = vr_ring_entry(ring), VR_CONNECTION_NONE);
    op->body = given;
    EXPECT_ERROR(ring, VR_ERROR_BAD_HANDLE);

    vr_ring_entry(ring);
    CHECK(strstr(vr_completion_text(EXPECT_ERROR(ring, VR_ERROR_INVALID_INPUT)), "not prepared"));
    vr_op_connect(vr_ring_entry(ring), NULL);
    EXPECT_ERROR(ring, VR_ERROR_INVALID_INPUT);
    vr_op_connect(vr_ring_entry(ring), "\x1b[2J");
    CHECK(!strchr(vr_completion_text(EXPECT_ERROR(ring, VR_ERROR_INVALID_INPUT)), '\x1b'));
    vr_op_add_memory(vr_ring_entry(ring), -1);
    EXPECT_ERROR(ring, VR_ERROR_INVALID_INPUT);
    vr_op_fan_out(vr_ring_entry(ring), NULL, SIZE_MAX, 1);
    EXPECT_ERROR(ring, VR_ERROR_INVALID_INPUT);
    vr_op_write(vr_ring_entry(ring), VR_CONNECTION_LOCAL, 1, 0, NULL);
    EXPECT_ERROR(ring, VR_ERROR_BAD_HANDLE);
    vr_op_read(vr_ring_entry(ring), VR_CONNECTION_LOCAL, 1, 0, NULL);
    EXPECT_ERROR(ring, VR_ERROR_BAD_HANDLE);
}

/* Whatever is wrong with a revoke, the region is given away, and closes. */
static void refused_revokes(void)
{
    for (int mistake = 0; mistake < 5; mistake++) {
        vr_buf *buf;
        vr_region *region;
        uint64_t handle;
        OK(vr_pool_alloc(client, 8, &buf));
        vr_op_expose(vr_ring_entry(ring), VR_CONNECTION_LOCAL, buf, VR_RIGHTS_ALL);
        OK(vr_completion_take_region(EXPECT(ring, VR_EVENT_EXPOSED), &region));
        OK(vr_region_handle(region, &handle));

        vr_op *op = vr_ring_entry(ring);
        vr_op_revoke(op, region);
        op->flags = mistake == 0 ? 1 << 20 : 0;
        op->reserved[0] = mistake == 1;
        op->body = mistake == 2 ? buf : NULL;
        op->header_len = mistake >= 3;
        op->header = mistake == 4 ? "x" : NULL;
        CHECK(next(ring)->event == VR_EVENT_FAILED);
        BAD(vr_region_size(region));
        /* It closes without waiting, as a dropped one does. */
        uint64_t deadline = now(CLOCK_MONOTONIC) + 60 * SECOND;
        do {
            CHECK(now(CLOCK_MONOTONIC) < deadline);
            vr_op_fetch_add(vr_ring_entry(ring), VR_CONNECTION_LOCAL, handle, 0, 1);
        } while (next(ring)->result != VR_ERROR_UNKNOWN_REGION);
    }
}

static void a_full_ring(int depth)
{
    int entries = 0, done = 0, full = 0;
    for (vr_op *op; (op = vr_ring_entry(ring)); entries++)
        vr_op_nop(op);
    CHECK(entries > depth && vr_ring_submit(ring) == entries && vr_ring_arm(ring) == 0);
    while (vr_ring_in_flight(ring) > 0) {
        vr_completion *completion = next(ring);
        done += completion->event == VR_EVENT_DONE;
        full += completion->result == VR_ERROR_RING_FULL;
    }
    CHECK(done == depth && done + full == entries);
}

static void trying_again_on_a_full_ring(int depth)
{
    for (int nop = 0; nop < depth + 3; nop++)
        vr_op_nop(vr_ring_entry(ring));
    uint64_t deadline = now(CLOCK_MONOTONIC) + 60 * SECOND;
    for (int done = 0; done < depth + 3;) {
        CHECK(now(CLOCK_MONOTONIC) < deadline);
        if (next(ring)->result == VR_ERROR_RING_FULL)
            vr_op_nop(vr_ring_entry(ring));
        else
            done++;
    }
    CHECK(vr_ring_in_flight(ring) == 0);
}

/* A message that is submitted alone has a way of its own into the ring. */
static void a_lone_call_on_a_full_ring(int depth)
{
    vr_completion *first, *again;
    vr_buf *sent;
    for (int nop = 0; nop < depth; nop++)
        vr_op_nop(vr_ring_entry(ring));
    CHECK(vr_ring_submit(ring) == depth);
    call_with_body();
    CHECK(vr_ring_submit(ring) == 1);
    vr_op_send(vr_ring_entry(ring), 77);
    CHECK(vr_ring_submit(ring) == 1 && vr_ring_in_flight(ring) == depth + 2);

    expect_body_back(VR_ERROR_RING_FULL, "ring");
    first = EXPECT_ERROR(ring, VR_ERROR_RING_FULL);
    CHECK(first->connection == 77 && first->user_data == 0 && first->header && !first->header_len);
    INVALID(vr_completion_take_sent(first, &sent), "no sent buffer");
    CHECK(!vr_ring_peek(ring, &again) && again == first && again->connection == 77);
    for (int nop = 0; nop < depth; nop++)
        CHECK(!*vr_completion_text(EXPECT(ring, VR_EVENT_DONE)));
    CHECK(!vr_ring_advance(ring) && vr_ring_in_flight(ring) == 0);
    INVALID(vr_ring_advance(ring), "peek or wait");
}

static void count(vr_completion *event, void *seen)
{
    CHECK(event->more && event->user_data == 5 && event->result == VR_ERROR_UNKNOWN_CONNECTION);
    ++*(int *)seen;
}

static void a_shared_ring(void)
{
    vr_shared_ring *shared;
    vr_completion *last;
    vr_connection nobody[] = {1, 2};
    vr_op op;
    int seen = 0;
    OK(vr_shared_ring_new(client, &shared));
    vr_op_fan_out(&op, nobody, 2, 1);
    op.user_data = 5;
    OK(vr_shared_ring_run_each(shared, &op, count, &seen, &last));
    CHECK(seen == 2 && last->user_data == 5 && last->result == VR_ERROR_NO_QUORUM);
    OK(vr_completion_drop(last));
    BAD(vr_completion_drop(last));
    INVALID(vr_shared_ring_run(shared, NULL, &last), "entry is null");
    OK(vr_shared_ring_drop(shared));
    BAD(vr_shared_ring_run(shared, &op, &last));
}

int main(void)
{
    option_structs();
    vr_config config = small_config();
    client = attach("embedded", &config), ring = new_ring(client);
    handles();
    entries();
    refused_revokes();
    a_full_ring((int)config.ring_depth);
    trying_again_on_a_full_ring((int)config.ring_depth);
    a_lone_call_on_a_full_ring((int)config.ring_depth);
    a_shared_ring();
    CHECK(vr_pool_in_use(client) == 0);

    /* Any order of dropping will do. */
    vr_buf *last;
    OK(vr_pool_copy(client, "kept", 5, &last));
    CHECK(!vr_client_drop(client) && !vr_ring_drop(ring));
    BAD(vr_client_drop(client));
    CHECK(!strcmp(vr_buf_data(last), "kept") && !vr_buf_drop(last));
    return 0;
}
