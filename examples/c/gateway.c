/* A storage gateway: gateway ADDRESS REPLICA...
 *
 * Worker threads pass each call on to every replica, from the one buffer that it arrived in. Once most
 * have replied, the caller gets the first one's reply. A replica that is lost is
 * logged and dialled again. SIGTERM drains: the calls that have been received are finished, and the
 * rest fail as not sent. Link with -pthread. */
#define _POSIX_C_SOURCE 200809L
#include "example.h"
#include <pthread.h>
#include <signal.h>
#include <string.h>

enum { WORKERS = 16, MAX_REPLICAS = 8 };
static const uint64_t PATIENCE_NS = UINT64_C(120000000000);

struct gateway {
    vr_shared_ring *ring;
    vr_connection replicas[MAX_REPLICAS];
    size_t count;
};

static void log_line(int priority, const char *line, void *file)
{
    fprintf(file, "<%d>%s\n", priority, line);
}

static void keep_first(vr_completion *answer, void *argument)
{
    vr_reply **reply = argument;
    if (!*reply || answer->result < 0)
        return;
    memcpy((*reply)->header, answer->header, answer->header_len);
    (*reply)->header_len = answer->header_len;
    if (answer->body)
        must(vr_completion_take_body(answer, &(*reply)->body));
    *reply = NULL;
}

/* Runs on a worker. Its calls count as the request's work, and end by its caller's deadline. */
static const char *replicate(vr_completion *request, vr_reply *reply, void *argument)
{
    const struct gateway *gateway = argument;
    vr_completion *verdict;
    vr_op calls;

    vr_op_fan_out(&calls, gateway->replicas, gateway->count, gateway->count / 2 + 1);
    calls.header = request->header;
    calls.header_len = request->header_len;
    calls.timeout_ns = PATIENCE_NS;
    if (request->body)
        must(vr_completion_take_body(request, &calls.body));
    must(vr_shared_ring_run_each(gateway->ring, &calls, keep_first, &reply, &verdict));
    const char *failure = verdict->result < 0 ? "too few replicas answered" : NULL;
    must(vr_completion_drop(verdict));
    return failure;
}

/* Waits for replicas that are not up yet. Each handle stays good through their restarts. */
static void connect_to_replicas(struct gateway *gateway, char **addresses)
{
    vr_op connects[MAX_REPLICAS];
    vr_completion *connected[MAX_REPLICAS];
    for (size_t each = 0; each < gateway->count; each++) {
        vr_op_connect(&connects[each], addresses[each]);
        connects[each].flags = VR_OP_RECONNECT;
        connects[each].timeout_ns = PATIENCE_NS;
    }
    must(vr_shared_ring_run_all(gateway->ring, connects, gateway->count, connected));
    for (size_t each = 0; each < gateway->count; each++) {
        must_have_succeeded(connected[each]);
        gateway->replicas[each] = connected[each]->connection;
        must(vr_completion_drop(connected[each]));
    }
}

/* A slow replica may not have had all that the others have acknowledged. */
static void finish_late_calls(const struct gateway *gateway)
{
    vr_completion *done;
    vr_op shutdown;
    vr_op_shutdown(&shutdown);
    shutdown.timeout_ns = PATIENCE_NS;
    must(vr_shared_ring_run(gateway->ring, &shutdown, &done));
    must_have_succeeded(done);
    must(vr_completion_drop(done));
}

static void print_metrics(const vr_client *client)
{
    static char text[1 << 16];
    if (vr_client_prometheus(client, text, sizeof text) < 0)
        fail(vr_last_error());
    fputs(text, stdout);
}

int main(int argc, char **argv)
{
    struct gateway gateway;
    vr_client *client;
    vr_server *server;
    sigset_t stops;
    if (argc < 3 || argc > 2 + MAX_REPLICAS)
        fail("usage: gateway ADDRESS REPLICA..., with up to 8 replicas");
    gateway.count = (size_t)argc - 2;

    vr_config config = patient_config();
    must(vr_log_to(log_line, stderr));
    must(vr_client_attach(VR_MODE_THREAD, NULL, &config, &client));
    must(vr_shared_ring_new(client, &gateway.ring));
    connect_to_replicas(&gateway, argv + 2);

    /* The library's threads, the workers among them, take no signals. */
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);
    must(vr_server_start(gateway.ring, argv[1], WORKERS, replicate, &gateway, &server));
    printf("listening on %s\n", vr_server_addresses(server));
    fflush(stdout);

    /* A server that has failed ends the program, so that its supervisor sees it. */
    while (sigtimedwait(&stops, NULL, &(struct timespec){.tv_sec = 1}) < 0)
        must(vr_server_check(server));
    must(vr_server_shutdown(server, PATIENCE_NS));
    finish_late_calls(&gateway);
    print_metrics(client);
    puts("drained");
    must(vr_shared_ring_drop(gateway.ring));
    must(vr_client_drop(client));
    return 0;
}
