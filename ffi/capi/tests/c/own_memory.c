/* own_memory MODE ADDRESS: wrapped and added memory, placement, flush and long headers. */
#include "test.h"
#include <stdatomic.h>
#include <sys/mman.h>

enum { LEN = 100000 };

static vr_client *client;
static vr_ring *caller, *server, *inbox;
static vr_connection near, far;
static atomic_int lent;
static char question[LEN], answer[LEN];

static void release(void *bytes)
{
    memset(bytes, 0xdd, LEN);
    free(bytes);
    lent--;
}

static vr_buf *wrapped_copy(const char *bytes)
{
    vr_buf *buf;
    char *copy = malloc(LEN);
    memcpy(copy, bytes, LEN);
    OK(vr_buf_wrap(copy, LEN, release, copy, &buf));
    CHECK(vr_buf_data(buf) == copy && vr_buf_len(buf) == LEN);
    lent++;
    return buf;
}

static vr_buf *wrapped_const(const char *bytes)
{
    vr_buf *buf;
    OK(vr_buf_wrap_const(bytes, LEN, NULL, NULL, &buf));
    return buf;
}

static vr_offer offer_of(vr_completion *completion)
{
    vr_offer offer;
    CHECK(completion->value == LEN && completion->more);
    OK(vr_completion_offer(completion, &offer));
    return offer;
}

static void check_destination(vr_completion *completion, const char *expected)
{
    vr_buf *buf;
    OK(vr_completion_take_destination(completion, &buf));
    CHECK(!memcmp(vr_buf_data(buf), expected, LEN));
    OK(vr_buf_drop(buf));
}

static void join(const char *address)
{
    vr_op *op = vr_ring_entry(inbox);
    vr_op_receive(op);
    op->flags = VR_OP_PLACING;
    OK(vr_ring_submit(inbox));
    vr_op_listen(vr_ring_entry(server), address);
    vr_op_connect(vr_ring_entry(caller), vr_completion_text(EXPECT(server, VR_EVENT_LISTENING)));
    OK(vr_ring_submit(caller));
    far = EXPECT(server, VR_EVENT_INCOMING)->connection;
    vr_op_accept(vr_ring_entry(server), far);
    EXPECT(server, VR_EVENT_CONNECTED);
    near = EXPECT(caller, VR_EVENT_CONNECTED)->connection;
    vr_connection_info info;
    OK(vr_client_connection_info(client, near, &info, sizeof info));
    CHECK(info.max_header == VR_LONGEST_HEADER);
}

static void placed_both_ways(void)
{
    vr_op *op = vr_ring_entry(caller);
    vr_op_call(op, near);
    op->header = answer, op->header_len = VR_LONGEST_HEADER;
    op->body = wrapped_copy(question), op->flags = VR_OP_PLACING;
    OK(vr_ring_submit(caller));
    vr_completion *got = EXPECT(inbox, VR_EVENT_OFFER);
    CHECK(got->header_len == VR_LONGEST_HEADER && !memcmp(got->header, answer, got->header_len));
    vr_offer offer = offer_of(got);

    vr_op_place(vr_ring_entry(server), offer, wrapped_const(answer));
    EXPECT_ERROR(server, VR_ERROR_INVALID_INPUT);
    vr_buf *short_one = wrapped_copy(answer);
    OK(vr_buf_truncate(short_one, 99));
    vr_op_place(vr_ring_entry(server), offer, short_one);
    const char *text = vr_completion_text(EXPECT_ERROR(server, VR_ERROR_TOO_LARGE));
    CHECK(strstr(text, "100000") && strstr(text, "99"));

    vr_op_place(vr_ring_entry(server), offer, wrapped_copy(answer));
    check_destination(got = EXPECT(server, VR_EVENT_REQUEST), question);
    CHECK(vr_completion_offer(got, &offer) == VR_ERROR_INVALID_INPUT);
    vr_op_reply(op = vr_ring_entry(server), got->request);
    op->body = wrapped_const(answer);
    OK(vr_ring_submit(server));
    offer = offer_of(EXPECT(caller, VR_EVENT_OFFER));
    vr_op_place(vr_ring_entry(caller), offer, wrapped_copy(question));
    check_destination(EXPECT(caller, VR_EVENT_REPLY), answer);
    CHECK(!EXPECT(caller, VR_EVENT_REPLY)->more);
    EXPECT(server, VR_EVENT_DONE);

    vr_op_send(op = vr_ring_entry(caller), near);
    op->body = wrapped_copy(question);
    OK(vr_ring_submit(caller));
    vr_op_decline(vr_ring_entry(server), offer_of(EXPECT(inbox, VR_EVENT_OFFER)));
    EXPECT(server, VR_EVENT_DONE);
    CHECK(!EXPECT_ERROR(caller, VR_ERROR_REJECTED)->outcome_unknown && lent == 1);
    vr_ring_advance(caller);
    CHECK(lent == 0);
}

static vr_buf *longest_list(vr_buf *shared)
{
    vr_buf *list, *part;
    OK(vr_shared_buf_slice(shared, 0, 1, &list));
    for (int nth = 1; nth < VR_MAX_PARTS; nth++) {
        OK(vr_shared_buf_slice(shared, 0, 1, &part));
        OK(vr_buf_push(list, part));
    }
    return list;
}

/* The tables of 64 such lists fill their area until they are reaped, and the next needs a page. */
static void a_reply_that_finds_no_room_fails_its_call(void)
{
    static vr_buf *held[2048];
    size_t count = 0;
    vr_op_call(vr_ring_entry(caller), near);
    OK(vr_ring_submit(caller));
    vr_request request = EXPECT(inbox, VR_EVENT_REQUEST)->request;
    while (vr_pool_alloc_reply(client, 1, &held[count]) == 0)
        CHECK(++count < 2048);
    OK(vr_buf_share(held[0]));
    for (int nth = 0; nth <= 64; nth++) {
        vr_op *op = vr_ring_entry(server);
        vr_op_reply(op, nth == 64 ? request : (vr_request){0});
        op->body = longest_list(held[0]);
    }
    EXPECT_ERROR(server, VR_ERROR_EXHAUSTED);
    for (int nth = 0; nth < 64; nth++)
        EXPECT_ERROR(server, VR_ERROR_UNKNOWN_CONNECTION);
    EXPECT_ERROR(caller, VR_ERROR_REJECTED);
    while (count)
        OK(vr_buf_drop(held[--count]));
    OK(vr_ring_advance(server));
}

static void unmap(void *pages)
{
    munmap(pages, LEN);
    lent--;
}

static vr_memory *added(void)
{
    vr_memory *memory;
    OK(vr_completion_take_memory(EXPECT(server, VR_EVENT_MEMORY_ADDED), &memory));
    return memory;
}

static vr_memory *add_mapping(char *pages)
{
    vr_buf *buf;
    CHECK(pages != MAP_FAILED);
    OK(vr_buf_wrap(pages, LEN, unmap, pages, &buf));
    lent++;
    vr_op_add_mapping(vr_ring_entry(server), buf);
    return added();
}

static vr_buf *all_of(const vr_memory *memory)
{
    vr_buf *slice;
    OK(vr_memory_slice(memory, 0, LEN, &slice));
    return slice;
}

static void remove_and_drop(vr_memory *memory)
{
    vr_op_remove_memory(vr_ring_entry(server), memory);
    EXPECT(server, VR_EVENT_DONE);
    vr_ring_advance(server);
    OK(vr_memory_drop(memory));
}

static void write_and_flush(vr_memory *memory, const char *bytes)
{
    CHECK(vr_memory_is_persistent(memory) == 1);
    CHECK(vr_memory_is_copied(memory) == vr_pool_copies_heap(client));
    vr_op_expose(vr_ring_entry(server), far, all_of(memory), VR_RIGHTS_WRITE);
    if (vr_memory_is_copied(memory)) {
        /* Memory that cannot be exposed can still be filled. */
        EXPECT_ERROR(server, VR_ERROR_PERMISSION_DENIED);
        vr_op *op = vr_ring_entry(caller);
        vr_op_send(op, near);
        op->body = wrapped_const(bytes);
        OK(vr_ring_submit(caller));
        vr_offer offer = offer_of(EXPECT(inbox, VR_EVENT_OFFER));
        vr_op_place(vr_ring_entry(server), offer, all_of(memory));
        EXPECT(server, VR_EVENT_MESSAGE), EXPECT(caller, VR_EVENT_DONE);
    } else {
        vr_region *region;
        uint64_t handle;
        OK(vr_completion_take_region(EXPECT(server, VR_EVENT_EXPOSED), &region));
        OK(vr_region_handle(region, &handle));
        vr_op_send(vr_ring_entry(server), far);
        EXPECT(server, VR_EVENT_DONE), EXPECT(inbox, VR_EVENT_MESSAGE);
        vr_op_write(vr_ring_entry(caller), near, handle, 0, wrapped_const(bytes));
        vr_op_flush(vr_ring_entry(caller), near, handle, 0, LEN, VR_FLUSH_PERSISTENT);
        EXPECT(caller, VR_EVENT_DONE), EXPECT(caller, VR_EVENT_DONE);
        vr_op_flush(vr_ring_entry(caller), near, handle, 0, LEN, 7);
        EXPECT_ERROR(caller, VR_ERROR_INVALID_INPUT);
        vr_op_revoke(vr_ring_entry(server), region);
        EXPECT(server, VR_EVENT_DONE);
    }
    remove_and_drop(memory);
}

static void files(void)
{
    static char found[LEN];
    char path[] = "/var/tmp/verbring-XXXXXX";
    int file = mkstemp(path);
    CHECK(file >= 0 && !ftruncate(file, LEN));
    vr_op_add_file(vr_ring_entry(server), file);
    vr_memory *by_fd = added();
    vr_memory *mapped = add_mapping(mmap(NULL, LEN, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    /* It was wrapped as writable, and is not. */
    vr_memory *read_only = add_mapping(mmap(NULL, LEN, PROT_READ, MAP_SHARED, file, 0));
    CHECK(!unlink(path));

    write_and_flush(by_fd, question);
    CHECK(pread(file, found, LEN, 0) == LEN && !memcmp(found, question, LEN));
    write_and_flush(mapped, answer);
    CHECK(pread(file, found, LEN, 0) == LEN && !memcmp(found, answer, LEN) && lent == 1);

    vr_op *op = vr_ring_entry(server);
    vr_op_call(op, far);
    op->destination = all_of(read_only);
    CHECK(strstr(vr_completion_text(EXPECT_ERROR(server, VR_ERROR_INVALID_INPUT)), "read-only"));
    remove_and_drop(read_only);
    vr_op_add_dmabuf(vr_ring_entry(server), file);
    EXPECT_ERROR(server, VR_ERROR_INVALID_INPUT);
    CHECK(lent == 0 && !close(file));
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    for (int at = 0; at < LEN; at++)
        question[at] = (char)(at % 251), answer[at] = (char)(at % 241);
    vr_config config = small_config();
    config.max_header = VR_LONGEST_HEADER;
    client = attach(argv[1], &config);
    caller = new_ring(client), server = new_ring(client), inbox = new_ring(client);
    join(argv[2]);
    placed_both_ways();
    a_reply_that_finds_no_room_fails_its_call();
    files();
    CHECK(!vr_ring_drop(caller) && !vr_ring_drop(server) && !vr_ring_drop(inbox));
    OK(vr_client_drop(client));
    return 0;
}
