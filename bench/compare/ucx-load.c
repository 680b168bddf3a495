// verbring-bench's storage load on UCX's active messages, for `just compare`:
//
//   ucx-load CONNECTIONS turn|random DEPTH HEADER REQUEST REPLY CPU SERVER_CPU WARM_UP TIME
//
// Sizes are in bytes and times in seconds; UCX_TLS chooses the transport. It forks its own server, and
// prints its figures as JSON. UCX is used at its best: one thread, no deadlines, buffers that are
// reused, and eager messages read where they land.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { LANES = 8, LINE = LANES * sizeof(uint64_t), PAGE = 4096, KEPT_SAMPLES = 1 << 21 };
// Up to the first, eager messages beat the rendezvous that UCX would choose.
enum { LONGEST_EAGER = 16 << 10, MAX_BODY = 16 << 20 };

static struct {
    size_t connections, depth, header, request, reply;
    bool is_random;
} load;

// A call in flight, at either end. Word 0 of its header is its index.
struct call {
    uint64_t header[LANES];
    uint64_t started;
    ucp_ep_h endpoint;
    void *outgoing, *incoming;
};

static ucp_worker_h worker;
static struct call *calls;

static void require(bool is_so, const char *otherwise) {
    if (is_so) return;
    fprintf(stderr, "ucx-load: %s\n", otherwise);
    _exit(1);
}

static void check(ucs_status_t status) {
    if (status != UCS_OK) require(false, ucs_status_string(status));
}

// Already faulted in.
static void *pages(size_t bytes) {
    bytes = (bytes / PAGE + 1) * PAGE;
    void *memory = aligned_alloc(PAGE, bytes);
    require(memory, "out of memory; ask for a smaller load");
    explicit_bzero(memory, bytes);
    return memory;
}

// Payloads: the same work as bench/src/touch.rs, for whole lines.

static inline void write_lines(uint64_t *payload, size_t bytes, uint64_t seed) {
    uint64_t words[LANES];
    for (int lane = 0; lane < LANES; lane++) words[lane] = seed + lane;
    for (size_t line = bytes / LINE; line; line--, payload += LANES)
        for (int lane = 0; lane < LANES; lane++) {
            payload[lane] = words[lane];
            words[lane] += LANES;
        }
}

// Keeps the sums from being optimised away.
static volatile uint64_t last_sum;

static inline void read_words(const char *payload, size_t bytes) {
    uint64_t sums[LANES] = {0}, sum = 0, word;
    for (; bytes >= LINE; bytes -= LINE, payload += LINE)
        for (int lane = 0; lane < LANES; lane++) {
            memcpy(&word, payload + lane * sizeof word, sizeof word);
            sums[lane] += word;
        }
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (; bytes; bytes -= sizeof word, payload += sizeof word) {
        memcpy(&word, payload, sizeof word);
        sum += word;
    }
    last_sum = sum;
}

// Messages, in both directions.

// The bytes of each body that arrives here, and what is done once it has been read.
static size_t incoming_bytes;
static void (*on_message)(struct call *);

static void on_sent(void *request, ucs_status_t status, void *call) {
    (void)call;
    check(status);
    ucp_request_free(request);
}

static inline void transmit(struct call *call, size_t bytes, uint32_t flags) {
    write_lines(call->outgoing, bytes, call->header[1]);
    // Only the fields that the mask names are read, so the rest need not be cleared.
    ucp_request_param_t param;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK;
    param.flags = bytes <= LONGEST_EAGER ? flags | UCP_AM_SEND_FLAG_EAGER : flags;
    param.cb.send = on_sent;
    void *request =
        ucp_am_send_nbx(call->endpoint, 0, call->header, load.header, call->outgoing, bytes, &param);
    if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request));
}

static void on_fetched(void *request, ucs_status_t status, size_t bytes, void *call) {
    check(status);
    ucp_request_free(request);
    read_words(((struct call *)call)->incoming, bytes);
    on_message(call);
}

static void fetch(struct call *call, void *descriptor, size_t bytes) {
    ucp_request_param_t param = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv_am = on_fetched,
        .user_data = call,
    };
    void *request = ucp_am_recv_data_nbx(worker, descriptor, call->incoming, bytes, &param);
    if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request));
}

static ucs_status_t on_arrival(void *context, const void *header, size_t header_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *param) {
    (void)context;
    uint64_t index;
    memcpy(&index, header, sizeof index);
    require(index < load.depth && header_bytes == load.header && bytes == incoming_bytes,
            "a message is not what was sent");
    struct call *call = &calls[index];
    if (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) {
        call->endpoint = param->reply_ep;
        memcpy(call->header, header, header_bytes);
    } else {
        read_words(header, header_bytes);
    }
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        fetch(call, data, bytes);
        return UCS_INPROGRESS;
    }
    read_words(data, bytes);
    on_message(call);
    return UCS_OK;
}

static void open_worker(size_t cpu, size_t receives, void (*handler)(struct call *)) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "cannot run on that CPU; choose another");

    incoming_bytes = receives;
    on_message = handler;
    calls = pages(load.depth * sizeof *calls);
    for (size_t index = 0; index < load.depth; index++) {
        calls[index].outgoing = pages(load.request + load.reply - receives);
        if (receives > LONGEST_EAGER) calls[index].incoming = pages(receives);
    }

    ucp_context_h context;
    check(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM},
                   NULL, &context));
    // A worker is for a single thread unless it asks otherwise.
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    ucp_am_handler_param_t arrivals = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ID |
                      UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_arrival,
    };
    check(ucp_worker_set_am_recv_handler(worker, &arrivals));
}

// The server.

static void on_request(struct call *call) { transmit(call, load.reply, 0); }

static _Noreturn void run_server(size_t cpu, int to_client) {
    open_worker(cpu, load.request, on_request);
    ucp_worker_attr_t self = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(worker, &self));
    require(send(to_client, self.address, self.address_length, 0) > 0, "the client is gone");
    while (true) ucp_worker_progress(worker);
}

// The client.

static ucp_ep_h *endpoints;
// Calls that are not in flight.
static struct call **idle;
static size_t idle_count;
static uint64_t calls_made;
static uint32_t *samples;

static void on_reply(struct call *call) { idle[idle_count++] = call; }

static double seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The CPU's counter, as in the bench.
static inline uint64_t ticks(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t count;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(count));
    return count;
#else
    return seconds() * 1e9;
#endif
}

static double ticks_per_second(void) {
    double began = seconds();
    uint64_t first = ticks();
    usleep(10000);
    return (ticks() - first) / (seconds() - began);
}

static inline ucp_ep_h next_endpoint(void) {
    static uint64_t turn, state;
    if (load.is_random) {
        // Knuth's linear congruential generator.
        state = state * 6364136223846793005u + 1442695040888963407u;
        turn = (state >> 32) * load.connections >> 32;
    } else if (++turn == load.connections) {
        turn = 0;
    }
    return endpoints[turn];
}

// Keeps the calls in flight for this many ticks, and returns how many ended. As in the bench, one
// reading of the clock ends a batch and starts its successors.
static size_t run_calls(uint64_t length) {
    size_t ended = 0;
    uint64_t now = ticks(), deadline = now + length;
    while (now < deadline) {
        for (; idle_count; calls_made++) {
            struct call *call = idle[--idle_count];
            write_lines(call->header, LINE, calls_made);
            call->header[0] = call - calls;
            call->started = now;
            call->endpoint = next_endpoint();
            transmit(call, load.request, UCP_AM_SEND_FLAG_REPLY);
        }
        while (!idle_count) ucp_worker_progress(worker);
        now = ticks();
        for (size_t nth = 0; nth < idle_count; nth++) {
            uint64_t took = now - idle[nth]->started;
            samples[ended++ % KEPT_SAMPLES] = took < UINT32_MAX ? took : UINT32_MAX;
        }
    }
    return ended;
}

static int ascending(const void *left, const void *right) {
    const uint32_t *a = left, *b = right;
    return *a < *b ? -1 : *a > *b;
}

static void run_client(size_t cpu, int from_server, double warm_up, double time) {
    open_worker(cpu, load.reply, on_reply);
    void *address = pages(16 * PAGE);
    require(recv(from_server, address, 16 * PAGE, 0) > 0, "the server did not start");
    endpoints = pages(load.connections * sizeof *endpoints);
    for (size_t nth = 0; nth < load.connections; nth++) {
        ucp_ep_params_t server = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        check(ucp_ep_create(worker, &server, &endpoints[nth]));
    }
    samples = pages(KEPT_SAMPLES * sizeof *samples);
    idle = pages(load.depth * sizeof *idle);
    for (size_t index = 0; index < load.depth; index++) on_reply(&calls[index]);

    double second = ticks_per_second();
    // An endpoint is wired up by its first calls, which is set-up and not warm-up. On shm it also
    // faults in each of the server's buffers for itself, and at random it meets them all.
    size_t set_up_calls = (load.is_random ? 2048 : 16) * load.connections;
    while (calls_made < set_up_calls) run_calls(second / 1000);
    run_calls(warm_up * second);
    double began = seconds();
    size_t ended = run_calls(time * second);
    double rate = ended / (seconds() - began);
    require(ended, "no call ended; give it more time");

    size_t kept = ended < KEPT_SAMPLES ? ended : KEPT_SAMPLES;
    qsort(samples, kept, sizeof *samples, ascending);
    printf("{\"p50\":%.0f,\"rate\":%.0f}\n", samples[kept / 2] * 1e9 / second, rate);
    require(fflush(stdout) == 0, "cannot print the figures");
}

static double number(const char *text, double least, double most) {
    char *end;
    double value = strtod(text, &end);
    if (end != text && !*end && value >= least && value <= most) return value;
    fprintf(stderr, "ucx-load: write a number from %g to %g in place of \"%s\"\n", least, most, text);
    exit(2);
}

// The client would otherwise spin for ever.
static void on_server_exit(int signal) {
    (void)signal;
    _exit(1);
}

int main(int count, char **arguments) {
    require(count == 11, "usage: ucx-load CONNECTIONS turn|random DEPTH HEADER REQUEST REPLY "
                         "CPU SERVER_CPU WARM_UP TIME");
    load.connections = number(arguments[1], 1, 30000);
    load.is_random = strcmp(arguments[2], "random") == 0;
    require(load.is_random || strcmp(arguments[2], "turn") == 0, "write the order as turn or random");
    load.depth = number(arguments[3], 1, 32768);
    load.header = number(arguments[4], 16, LINE);
    load.request = number(arguments[5], 0, MAX_BODY);
    load.reply = number(arguments[6], 0, MAX_BODY);
    require(load.header % 8 == 0 && load.request % LINE == 0 && load.reply % LINE == 0,
            "make the header a multiple of 8 bytes, and the bodies multiples of 64");
    size_t cpu = number(arguments[7], 0, CPU_SETSIZE - 1);
    size_t server_cpu = number(arguments[8], 0, CPU_SETSIZE - 1);
    double warm_up = number(arguments[9], 0, 86400), time = number(arguments[10], 0, 86400);

    int ends[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "cannot make a socket pair");
    signal(SIGCHLD, on_server_exit);
    pid_t client = getpid(), server = fork();
    require(server >= 0, "cannot start the server");
    if (server == 0) {
        require(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == client, "the client is gone");
        run_server(server_cpu, ends[1]);
    }
    run_client(cpu, ends[0], warm_up, time);
    signal(SIGCHLD, SIG_DFL);
    kill(server, SIGKILL);
    waitpid(server, NULL, 0);
    _exit(0);
}
