/* The library is a good guest in a process: process MODE ECHO_ADDRESS. */
#include "test.h"
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

enum { MAX_FD = 1024 };

static vr_context *context;
static int lines_logged;

static void log_line(int priority, const char *line, void *argument)
{
    CHECK(*line && !strchr(line, '\n'));
    CHECK(priority >= 3 && priority <= 6 && argument == &lines_logged);
    __atomic_add_fetch(&lines_logged, 1, __ATOMIC_RELAXED);
}

/* Writes into a connection whose other end vanishes, with SIGPIPE left fatal. */
static void lose_a_peer(vr_client *client, const char *listen_on)
{
    vr_config config = small_config();
    vr_client *peer = attach("thread", &config);
    vr_ring *theirs = new_ring(peer), *ours = new_ring(client);
    vr_op_listen(vr_ring_entry(ours), listen_on);
    vr_op_connect(vr_ring_entry(theirs), vr_completion_text(EXPECT(ours, VR_EVENT_LISTENING)));
    OK(vr_ring_submit(theirs));
    vr_connection connection = EXPECT(ours, VR_EVENT_INCOMING)->connection;
    vr_op_accept(vr_ring_entry(ours), connection);
    EXPECT(ours, VR_EVENT_CONNECTED);
    EXPECT(theirs, VR_EVENT_CONNECTED);
    CHECK(!vr_ring_drop(theirs) && !vr_client_drop(peer));
    do
        vr_op_send(vr_ring_entry(ours), connection);
    while (next(ours)->result == 0);
    OK(vr_ring_drop(ours));
}

/* A daemon that takes its signals through sigwait or a signalfd needs every thread to block them. */
static void check_other_threads_block_signals(void)
{
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], line[256];
        unsigned long long blocked = 0;
        int threads = 0;
        if (atoi(task->d_name) == 0 || atoi(task->d_name) == getpid())
            continue;
        snprintf(path, sizeof path, "/proc/self/task/%s/status", task->d_name);
        FILE *status = fopen(path, "re");
        while (status && fgets(line, sizeof line, status)) {
            sscanf(line, "Threads: %d", &threads);
            sscanf(line, "SigBlk: %llx", &blocked);
        }
        /* One that has just ended shows zero for both. */
        CHECK(threads == 0 || blocked >> (SIGTERM - 1) & 1);
        if (status)
            fclose(status);
    }
    closedir(tasks);
}

static void stop(int signal)
{
    (void)signal;
    vr_context_stop_loop(context);
}

static void *use_the_context(void *ring)
{
    vr_op_nop(vr_ring_entry(ring));
    EXPECT(ring, VR_EVENT_DONE);
    CHECK(vr_context_drop(context) == VR_ERROR_INVALID_INPUT);
    raise(SIGUSR1);
    return NULL;
}

static void stop_from_a_signal_handler(void)
{
    vr_config config = small_config();
    vr_client *client;
    pthread_t other;
    OK(vr_context_new(NULL, &context));
    OK(vr_context_attach(context, &config, &client));
    vr_ring *ring = new_ring(client);
    signal(SIGUSR1, stop);
    raise(SIGUSR1);
    OK(vr_context_run_loop(context));
    CHECK(!pthread_create(&other, NULL, use_the_context, ring));
    OK(vr_context_run_loop(context));
    pthread_join(other, NULL);
    CHECK(!vr_context_wake(context) && vr_context_stats(context, NULL, 0) > 0);
    OK(vr_context_shutdown(context, 10 * SECOND));
    CHECK(vr_context_poll(context) == VR_ERROR_BAD_HANDLE && vr_client_is_attached(client) == 0);
    CHECK(!vr_ring_drop(ring) && !vr_client_drop(client));
}

static void a_runtime(void)
{
    vr_context_config budget;
    vr_config config = small_config();
    vr_runtime *runtime;
    vr_client *client, *second;
    OK(vr_context_config_default(&budget, sizeof budget));
    budget.memory = (size_t)vr_config_footprint(&config);
    OK(vr_runtime_start(&budget, &runtime));
    CHECK(vr_runtime_reactors(runtime) == 1);
    OK(vr_runtime_attach_to(runtime, 0, &config, &client));
    CHECK(vr_runtime_attach(runtime, &config, &second) == VR_ERROR_LIMIT_REACHED);
    vr_ring *ring = new_ring(client);
    vr_op_receive(vr_ring_entry(ring));
    CHECK(vr_ring_submit(ring) == 1 && vr_runtime_stats(runtime, NULL, 0) > 0);
    OK(vr_runtime_drop(runtime));
    EXPECT_ERROR(ring, VR_ERROR_DETACHED);
    vr_completion *none;
    vr_ring_advance(ring);
    CHECK(vr_ring_wait_for(ring, 60 * SECOND, &none) == VR_ERROR_DETACHED);
    CHECK(vr_runtime_shutdown(runtime, SECOND) == VR_ERROR_BAD_HANDLE);
    CHECK(!vr_ring_drop(ring) && !vr_client_drop(client));
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    bool inherited[MAX_FD];
    struct sigaction before[32], after;
    signal(SIGPIPE, SIG_DFL);
    for (int fd = 0; fd < MAX_FD; fd++)
        inherited[fd] = fcntl(fd, F_GETFD) >= 0;
    for (int signal = 1; signal < 32; signal++)
        sigaction(signal, NULL, &before[signal]);
    CHECK(!vr_log_to(log_line, &lines_logged));
    CHECK(vr_log_to(log_line, NULL) == VR_ERROR_INVALID_INPUT);

    char shm[64];
    snprintf(shm, sizeof shm, "shm://capi-process-%d", getpid());
    vr_config config = small_config();
    vr_client *client = attach(argv[1], &config);
    lose_a_peer(client, "tcp://127.0.0.1:0");
    lose_a_peer(client, shm);
    vr_ring *ring = new_ring(client);
    vr_shared_ring *shared;
    char second_choice[300];
    snprintf(second_choice, sizeof second_choice, "%s-nobody,%s", shm, argv[2]);
    connect_to(ring, second_choice);
    OK(vr_shared_ring_new(client, &shared));
    /* Passing an address over is a fallback. A daemon logs its own. */
    CHECK(argv[1][0] == '/' || __atomic_load_n(&lines_logged, __ATOMIC_RELAXED) > 0);

    int opened = 0;
    for (int fd = 0; fd < MAX_FD; fd++) {
        int flags = inherited[fd] ? -1 : fcntl(fd, F_GETFD);
        CHECK(flags < 0 || flags & FD_CLOEXEC);
        opened += flags >= 0;
    }
    CHECK(opened > 0);
    for (int signal = 1; signal < 32; signal++)
        CHECK(!sigaction(signal, NULL, &after) && after.sa_handler == before[signal].sa_handler);
    check_other_threads_block_signals();
    CHECK(!vr_shared_ring_drop(shared) && !vr_ring_drop(ring) && !vr_client_drop(client));

    stop_from_a_signal_handler();
    a_runtime();
    return 0;
}
