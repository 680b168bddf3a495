/* Calls an echo server with a 64-byte header, one call at a time, and prints the mean round trip
 * in nanoseconds: round-trip ADDRESS MILLISECONDS. */
#define _POSIX_C_SOURCE 200809L
#include "example.h"
#include <time.h>

/* Calls between looks at the clock. The first batch is the warm-up. */
enum { BATCH = 100 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static void call_batch(vr_ring *ring, vr_connection connection)
{
    static const char header[64] = {7};
    for (int call = 0; call < BATCH; call++) {
        vr_completion *reply;
        vr_op *op = vr_ring_entry(ring);
        vr_op_call(op, connection);
        op->header = header;
        op->header_len = sizeof header;
        must(vr_ring_submit(ring));
        must(vr_ring_wait(ring, &reply));
        must_have_succeeded(reply);
        if (reply->header_len != sizeof header)
            fail("a call was not echoed");
        must(vr_ring_advance(ring));
    }
}

int main(int argc, char **argv)
{
    vr_client *client;
    vr_ring *ring;
    if (argc != 3)
        fail("usage: round-trip ADDRESS MILLISECONDS");
    must(vr_client_attach(VR_MODE_EMBEDDED, NULL, NULL, &client));
    must(vr_client_ring(client, &ring));
    vr_connection connection = connect_and_wait(ring, argv[1]);

    call_batch(ring, connection);
    double duration = atof(argv[2]) * 1e6, start = now(), calls = 0;
    do {
        call_batch(ring, connection);
        calls += BATCH;
    } while (now() - start < duration);
    printf("%.1f\n", (now() - start) / calls);

    must(vr_ring_drop(ring));
    must(vr_client_drop(client));
    return 0;
}
