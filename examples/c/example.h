/* What the examples share. */
#include <stdio.h>
#include <stdlib.h>
#include <verbring.h>

static inline void fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(1);
}

/* Passes on what a library function returned, unless that is an error. */
static inline int must(int returned)
{
    if (returned < 0)
        fail(vr_last_error());
    return returned;
}

static inline void must_have_succeeded(vr_completion *completion)
{
    if (completion->result < 0)
        fail(vr_completion_text(completion));
}

/* The defaults, but patient enough for valgrind or an emulator on a busy machine. */
static inline vr_config patient_config(void)
{
    vr_config config;
    must(vr_config_default(&config, sizeof config));
    config.handshake_timeout_ns = config.keepalive_ns = UINT64_C(120000000000);
    return config;
}

/* Connects on a ring that has nothing else under way. */
static inline vr_connection connect_and_wait(vr_ring *ring, const char *address)
{
    vr_completion *completion;
    vr_op_connect(vr_ring_entry(ring), address);
    must(vr_ring_submit(ring));
    must(vr_ring_wait(ring, &completion));
    must_have_succeeded(completion);
    vr_connection connection = completion->connection;
    must(vr_ring_advance(ring));
    return connection;
}
