/* Calls an echo server in three ways, for MILLISECONDS each, and prints the mean nanoseconds for a
 * call: round-trip ADDRESS MILLISECONDS. Every call has a 64-byte header. They go one at a time,
 * then one at a time with a 4 KiB body, then 32 at a time. */
#define _POSIX_C_SOURCE 200809L
#include "example.h"
#include <time.h>

/* Calls between looks at the clock. The first lap is the warm-up. */
enum { LAP = 128 };

static vr_client *client;
static vr_ring *ring;
static vr_connection connection;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static inline void lap(size_t body_len, int at_a_time)
{
    static const char header[64] = {7};
    for (int made = 0; made < LAP; made += at_a_time) {
        for (int call = 0; call < at_a_time; call++) {
            vr_op *op = vr_ring_entry(ring);
            vr_op_call(op, connection);
            op->header = header;
            op->header_len = sizeof header;
            if (body_len)
                must(vr_pool_alloc(client, body_len, &op->body));
        }
        must(vr_ring_submit(ring));
        for (int call = 0; call < at_a_time; call++) {
            vr_completion *reply;
            must(vr_ring_wait(ring, &reply));
            must_have_succeeded(reply);
            if (reply->header_len != sizeof header || (body_len && reply->body_len != body_len))
                fail("a call was not echoed");
            must(vr_ring_advance(ring));
        }
    }
}

static void small_calls(void) { lap(0, 1); }
static void calls_with_bodies(void) { lap(4096, 1); }
static void batches(void) { lap(0, 32); }

static double mean(void (*run_lap)(void), double duration)
{
    run_lap();
    double start = now(), calls = 0;
    do {
        run_lap();
        calls += LAP;
    } while (now() - start < duration);
    return (now() - start) / calls;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        fail("usage: round-trip ADDRESS MILLISECONDS");
    must(vr_client_attach(VR_MODE_EMBEDDED, NULL, NULL, &client));
    must(vr_client_ring(client, &ring));
    connection = connect_and_wait(ring, argv[1]);

    double duration = atof(argv[2]) * 1e6;
    double small = mean(small_calls, duration);
    double with_bodies = mean(calls_with_bodies, duration);
    printf("%.1f %.1f %.1f\n", small, with_bodies, mean(batches, duration));

    must(vr_ring_drop(ring));
    must(vr_client_drop(client));
    return 0;
}
