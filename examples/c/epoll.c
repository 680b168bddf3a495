/* Keeps calls to an echo server in flight from an epoll loop: epoll ADDRESS.
 * The reactor is embedded, so the ring's one fd is all that the loop has to watch. */
#include "example.h"
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { CALLS = 200, DEPTH = 8, SIZE = 64 << 10 };

static vr_client *client;
static vr_ring *ring;
static unsigned started, answered;

static void start_call(vr_connection connection)
{
    vr_op *op = vr_ring_entry(ring);
    vr_op_call(op, connection);
    op->user_data = ++started;
    must(vr_pool_alloc(client, SIZE, &op->body));
    memset(vr_buf_data(op->body), (int)started, SIZE);
}

static void handle(vr_completion *completion)
{
    const unsigned char *body = completion->body;
    must_have_succeeded(completion);
    if (completion->event == VR_EVENT_REPLY) {
        if (completion->body_len != SIZE || body[SIZE - 1] != (completion->user_data & 0xff))
            fail("the reply is not the request");
        answered++;
    }
    while (started < CALLS && started - answered < DEPTH)
        start_call(completion->connection);
}

/* The one rule: before every sleep, reap until the ring is armed. */
static void reap(void)
{
    vr_completion *completion;
    do {
        while (vr_ring_peek(ring, &completion) == 0) {
            handle(completion);
            must(vr_ring_advance(ring));
        }
        must(vr_ring_submit(ring));
    } while (!must(vr_ring_arm(ring)));
}

int main(int argc, char **argv)
{
    if (argc != 2)
        fail("usage: epoll ADDRESS");
    vr_config config = patient_config();
    config.max_message = SIZE;
    config.send_bytes = config.receive_bytes = 2 * DEPTH * SIZE;
    config.max_connections = 1;
    config.small_buffers = 4 * DEPTH;
    must(vr_client_attach(VR_MODE_EMBEDDED, NULL, &config, &client));
    must(vr_client_ring(client, &ring));

    int poller = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(poller, EPOLL_CTL_ADD, must(vr_ring_fd(ring)), &event) < 0)
        fail(strerror(errno));

    vr_op_connect(vr_ring_entry(ring), argv[1]);
    for (reap(); answered < CALLS; reap())
        epoll_wait(poller, &event, 1, -1);
    printf("%u calls answered\n", answered);

    close(poller);
    must(vr_ring_drop(ring));
    must(vr_client_drop(client));
    return 0;
}
