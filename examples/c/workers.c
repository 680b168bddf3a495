/* 64 threads make blocking calls to an echo server over one connection: workers ADDRESS.
 * Link with -pthread. */
#include "example.h"
#include <pthread.h>
#include <string.h>

enum { WORKERS = 64, CALLS = 20 };

static vr_shared_ring *ring;
static vr_connection connection;

/* Sleeps until the operation is done. */
static vr_completion *run(const vr_op *op)
{
    vr_completion *completion;
    must(vr_shared_ring_run(ring, op, &completion));
    must_have_succeeded(completion);
    return completion;
}

static void *work(void *number)
{
    for (int call = 0; call < CALLS; call++) {
        char text[VR_MAX_HEADER];
        vr_op op;
        vr_op_call(&op, connection);
        op.header = text;
        op.header_len = (size_t)snprintf(text, sizeof text, "call %d of %d", call, *(int *)number);
        vr_completion *reply = run(&op);
        if (reply->header_len != op.header_len || memcmp(reply->header, text, op.header_len))
            fail("the reply is not the request");
        must(vr_completion_drop(reply));
    }
    return NULL;
}

int main(int argc, char **argv)
{
    vr_client *client;
    pthread_t workers[WORKERS];
    int numbers[WORKERS];
    vr_op op;
    if (argc != 2)
        fail("usage: workers ADDRESS");
    vr_config config = patient_config();
    must(vr_client_attach(VR_MODE_THREAD, NULL, &config, &client));
    must(vr_shared_ring_new(client, &ring));

    vr_op_connect(&op, argv[1]);
    vr_completion *connected = run(&op);
    connection = connected->connection;
    must(vr_completion_drop(connected));

    for (int each = 0; each < WORKERS; each++) {
        numbers[each] = each;
        if (pthread_create(&workers[each], NULL, work, &numbers[each]))
            fail("cannot start a thread");
    }
    for (int each = 0; each < WORKERS; each++)
        pthread_join(workers[each], NULL);
    printf("%d calls answered\n", WORKERS * CALLS);

    must(vr_shared_ring_drop(ring));
    must(vr_client_drop(client));
    return 0;
}
