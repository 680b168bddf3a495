/* An echo server in a libevent loop, until SIGTERM: libevent ADDRESS. Link with -levent. */
#include "example.h"
#include <event2/event.h>
#include <signal.h>

enum { LISTEN = 1 };

static void handle(vr_ring *ring, vr_completion *completion)
{
    if (completion->user_data == LISTEN)
        must_have_succeeded(completion);
    if (completion->event == VR_EVENT_LISTENING) {
        printf("listening on %s\n", vr_completion_text(completion));
        fflush(stdout);
    } else if (completion->event == VR_EVENT_INCOMING) {
        vr_op_accept(vr_ring_entry(ring), completion->connection);
    } else if (completion->event == VR_EVENT_REQUEST) {
        vr_op *op = vr_ring_entry(ring);
        vr_op_reply(op, completion->request);
        op->header = completion->header;
        op->header_len = completion->header_len;
        if (completion->body)
            must(vr_completion_take_body(completion, &op->body));
    }
}

/* Comes back to the ring after the loop has looked at its other events. */
static struct event *again;
static const struct timeval at_once;

static void on_readable(evutil_socket_t fd, short what, void *ring)
{
    vr_completion *completion;
    (void)fd, (void)what;
    /* A bounded batch, so that a busy peer cannot starve the loop's other events. */
    for (int batch = 0; batch < 64 && vr_ring_peek(ring, &completion) == 0; batch++) {
        handle(ring, completion);
        must(vr_ring_advance(ring));
    }
    must(vr_ring_submit(ring));
    if (!must(vr_ring_arm(ring)))
        event_add(again, &at_once);
}

static void on_signal(evutil_socket_t signal, short what, void *base)
{
    (void)signal, (void)what;
    event_base_loopbreak(base);
}

int main(int argc, char **argv)
{
    vr_client *client;
    vr_ring *ring;
    if (argc != 2)
        fail("usage: libevent ADDRESS");
    vr_config config = patient_config();
    must(vr_client_attach(VR_MODE_EMBEDDED, NULL, &config, &client));
    must(vr_client_ring(client, &ring));

    vr_op *op = vr_ring_entry(ring);
    vr_op_listen(op, argv[1]);
    op->user_data = LISTEN;
    vr_op_receive(vr_ring_entry(ring));
    must(vr_ring_submit(ring));

    struct event_base *base = event_base_new();
    struct event *term = evsignal_new(base, SIGTERM, on_signal, base);
    int fd = must(vr_ring_fd(ring));
    struct event *readable = event_new(base, fd, EV_READ | EV_PERSIST, on_readable, ring);
    again = evtimer_new(base, on_readable, ring);
    event_add(term, NULL);
    event_add(readable, NULL);
    event_add(again, &at_once);
    event_base_dispatch(base);

    event_free(again);
    event_free(readable);
    event_free(term);
    event_base_free(base);
    must(vr_ring_drop(ring));
    must(vr_client_drop(client));
    return 0;
}
