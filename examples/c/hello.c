/* Makes one call to an echo server, and prints the reply.
 *
 *     cc hello.c $(pkg-config --cflags --libs verbring) -o hello && ./hello shm://echo
 */
#include "example.h"

int main(int argc, char **argv)
{
    vr_client *client;
    vr_ring *ring;
    vr_completion *reply;
    if (argc != 2)
        fail("usage: hello ADDRESS");
    must(vr_client_attach(VR_MODE_THREAD, NULL, NULL, &client));
    must(vr_client_ring(client, &ring));
    vr_connection connection = connect_and_wait(ring, argv[1]);

    vr_op *op = vr_ring_entry(ring);
    vr_op_call(op, connection);
    must(vr_pool_copy(client, "hello", 5, &op->body));
    must(vr_ring_submit(ring));

    must(vr_ring_wait(ring, &reply));
    must_have_succeeded(reply);
    printf("%.*s\n", (int)reply->body_len, (const char *)reply->body);
    must(vr_ring_advance(ring));

    must(vr_ring_drop(ring));
    must(vr_client_drop(client));
    return 0;
}
