/* A forked child gets an error from its parent's handles, and can start afresh: fork MODE ECHO_ADDRESS. */
#include "test.h"
#include <pthread.h>
#include <sys/wait.h>

#define DETACHED(call) CHECK((call) == VR_ERROR_DETACHED)

static void call(vr_ring *ring, vr_connection connection)
{
    vr_op_call(vr_ring_entry(ring), connection);
    EXPECT(ring, VR_EVENT_REPLY);
}

static void *run_loop(void *context)
{
    /* The main thread has it for a moment whenever it looks. */
    while (vr_context_run_loop(context) == VR_ERROR_INVALID_INPUT)
        ;
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    vr_config config = small_config();
    vr_client *client = attach(argv[1], &config), *other;
    vr_ring *ring = new_ring(client);
    vr_connection connection = connect_to(ring, argv[2]);
    vr_buf *kept, *exposed;
    vr_region *region;
    vr_shared_ring *shared;
    vr_context *context, *running;
    pthread_t runner;
    vr_runtime *runtime;
    vr_completion *completion;
    vr_op nop;
    int status;
    OK(vr_pool_copy(client, "parent", 7, &kept));
    OK(vr_pool_alloc(client, 8, &exposed));
    vr_op_expose(vr_ring_entry(ring), connection, exposed, VR_RIGHTS_READ);
    OK(vr_completion_take_region(EXPECT(ring, VR_EVENT_EXPOSED), &region));
    OK(vr_shared_ring_new(client, &shared));
    OK(vr_context_new(NULL, &context));
    OK(vr_runtime_start(NULL, &runtime));
    OK(vr_context_new(NULL, &running));
    CHECK(!pthread_create(&runner, NULL, run_loop, running));
    while (vr_context_fd(running) >= 0)
        usleep(1000);
    char *bytes = vr_buf_data(kept);

    pid_t child = fork();
    if (child == 0) {
        alarm(100);
        CHECK(!*bytes && vr_buf_data(kept) == bytes);
        strcpy(bytes, "child");
        vr_op_send(vr_ring_entry(ring), connection);
        EXPECT_ERROR(ring, VR_ERROR_DETACHED);
        OK(vr_ring_advance(ring));
        DETACHED(vr_ring_wait(ring, &completion));
        DETACHED(vr_pool_alloc(client, 1, &exposed));
        DETACHED(vr_client_stats(client, NULL, 0));
        DETACHED(vr_region_write_at(region, 0, "child", 6));
        CHECK(!vr_region_atomic(region, 0));
        vr_op_nop(&nop);
        OK(vr_shared_ring_run(shared, &nop, &completion));
        DETACHED(completion->result);
        CHECK(!vr_context_poll(context) && !vr_context_run_loop(context));
        DETACHED(vr_context_attach(context, &config, &other));
        DETACHED(vr_context_shutdown(context, 1000 * SECOND));
        DETACHED(vr_context_shutdown(running, 1000 * SECOND));
        DETACHED(vr_runtime_attach(runtime, &config, &other));
        DETACHED(vr_runtime_stats(runtime, NULL, 0));
        DETACHED(vr_runtime_shutdown(runtime, 1000 * SECOND));
        CHECK(!vr_buf_drop(kept) && !vr_region_drop(region) && !vr_shared_ring_drop(shared));
        CHECK(!vr_ring_drop(ring) && !vr_client_drop(client));
        ring = new_ring(attach(argv[1], &config));
        call(ring, connect_to(ring, argv[2]));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(!vr_context_stop_loop(running) && !pthread_join(runner, NULL));
    CHECK(!strcmp(bytes, "parent"));
    call(ring, connection);
    return 0;
}
