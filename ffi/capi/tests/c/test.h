/* What the C tests share. A MODE is thread, embedded, or the path of a daemon's socket. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <verbring.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) >= 0)
#define MILLISECOND UINT64_C(1000000)
#define SECOND (1000 * MILLISECOND)

static inline void check(bool holds, const char *what, const char *file, int line)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s (last error: %s)\n", file, line, what, vr_last_error());
        exit(1);
    }
}

static inline uint64_t now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

static inline vr_config small_config(void)
{
    vr_config config;
    OK(vr_config_default(&config, sizeof config));
    config.max_message = 1 << 20;
    config.send_bytes = config.receive_bytes = 4 << 20;
    config.max_connections = 8;
    config.small_buffers = 256;
    return config;
}

static inline vr_client *attach(const char *mode, const vr_config *config)
{
    vr_client *client;
    if (!strcmp(mode, "thread"))
        OK(vr_client_attach(VR_MODE_THREAD, NULL, config, &client));
    else if (!strcmp(mode, "embedded"))
        OK(vr_client_attach(VR_MODE_EMBEDDED, NULL, config, &client));
    else
        OK(vr_client_attach(VR_MODE_DAEMON, mode, config, &client));
    return client;
}

static inline vr_ring *new_ring(vr_client *client)
{
    vr_ring *ring;
    OK(vr_client_ring(client, &ring));
    return ring;
}

/* Submits, lets go of the completion that is shown, if any, and waits for the next. */
static inline vr_completion *next(vr_ring *ring)
{
    vr_completion *completion;
    OK(vr_ring_submit(ring));
    vr_ring_advance(ring);
    OK(vr_ring_wait_for(ring, 60 * SECOND, &completion));
    return completion;
}

#define EXPECT(ring, event) expect(ring, event, 0, __FILE__, __LINE__)
#define EXPECT_ERROR(ring, code) expect(ring, VR_EVENT_FAILED, code, __FILE__, __LINE__)

static inline vr_completion *expect(vr_ring *ring, uint32_t event, int result, const char *file,
                                    int line)
{
    vr_completion *got = next(ring);
    if (got->event != event || got->result != result) {
        fprintf(stderr, "%s:%d: got event %u and result %d, not %u and %d: %s\n", file, line,
                got->event, got->result, event, result, vr_completion_text(got));
        exit(1);
    }
    return got;
}

static inline vr_connection connect_to(vr_ring *ring, const char *address)
{
    vr_op_connect(vr_ring_entry(ring), address);
    return EXPECT(ring, VR_EVENT_CONNECTED)->connection;
}
