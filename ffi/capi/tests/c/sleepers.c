/* While 64 workers wait on one connection, the whole process uses no CPU: sleepers MODE. */
#include "test.h"
#include <pthread.h>

enum { WORKERS = 64 };

static vr_shared_ring *shared;
static vr_connection connection;

static void *work(void *unused)
{
    vr_completion *reply;
    vr_op op;
    vr_op_call(&op, connection);
    OK(vr_shared_ring_run(shared, &op, &reply));
    CHECK(reply->event == VR_EVENT_REPLY && !vr_completion_drop(reply));
    return unused;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    vr_config config = small_config();
    vr_client *client = attach(argv[1], &config);
    vr_ring *server = new_ring(client), *caller = new_ring(client);
    OK(vr_shared_ring_new(client, &shared));
    vr_op_listen(vr_ring_entry(server), "tcp://127.0.0.1:0");
    vr_op_connect(vr_ring_entry(caller), vr_completion_text(EXPECT(server, VR_EVENT_LISTENING)));
    OK(vr_ring_submit(caller));
    vr_connection incoming = EXPECT(server, VR_EVENT_INCOMING)->connection;
    vr_op_accept(vr_ring_entry(server), incoming);
    EXPECT(server, VR_EVENT_CONNECTED);
    connection = EXPECT(caller, VR_EVENT_CONNECTED)->connection;

    pthread_t workers[WORKERS];
    vr_request requests[WORKERS];
    vr_op_receive(vr_ring_entry(server));
    for (int each = 0; each < WORKERS; each++)
        CHECK(!pthread_create(&workers[each], NULL, work, NULL));
    for (int each = 0; each < WORKERS; each++)
        requests[each] = EXPECT(server, VR_EVENT_REQUEST)->request;

    uint64_t before = now(CLOCK_PROCESS_CPUTIME_ID);
    sleep(2);
    CHECK(now(CLOCK_PROCESS_CPUTIME_ID) - before < 2 * SECOND / 100);

    for (int each = 0; each < WORKERS; each++)
        vr_op_reply(vr_ring_entry(server), requests[each]);
    OK(vr_ring_submit(server));
    for (int each = 0; each < WORKERS; each++)
        pthread_join(workers[each], NULL);
    CHECK(!vr_shared_ring_drop(shared) && !vr_ring_drop(server) && !vr_ring_drop(caller));
    OK(vr_client_drop(client));
    return 0;
}
