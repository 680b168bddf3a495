/*
 * libverbring: an io_uring-like queue runtime over RDMA verbs, shared memory and TCP.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 *     vr_client_attach(VR_MODE_THREAD, NULL, NULL, &client);
 *     vr_client_ring(client, &ring);
 *     vr_op_connect(vr_ring_entry(ring), "shm://echo");    get an entry and prepare it
 *     vr_ring_submit(ring);
 *     vr_ring_wait(ring, &completion);                     or vr_ring_peek
 *     vr_ring_advance(ring);
 *
 * Errors.   A function that returns an int gives 0 or more, or a negative errno: one of the
 *           VR_ERROR_ codes. vr_last_error() then has the cause and the remedy in one line.
 *           Outputs come last, and are written only on success.
 * Handles.  A pointer to an opaque struct is a checked handle, not an address: one that is null,
 *           dropped, given away or of another type gives VR_ERROR_BAD_HANDLE. Dropping a handle
 *           while another thread uses it is not detected. Handles may be dropped in any order.
 * Threads.  A handle that a function takes as const may be used by many threads at once, and any
 *           other by one at a time.
 * Strings.  UTF-8, ending in NUL. The library keeps no pointer of yours, except that those in an
 *           entry must last until it is submitted.
 * Versions. A program works with the library of its header's version, and with any later one.
 * Process.  The library installs no signal handler, raises no SIGPIPE, and opens every fd
 *           close-on-exec. In a forked child, a call on a parent's handle gives VR_ERROR_DETACHED
 *           or does nothing, and a parent's buffer is the child's own zeros.
 */

#ifndef VERBRING_H
#define VERBRING_H

/* Generated from the library's source by `just header`. */

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * The most bytes in a header, unless both ends have raised `max_header`.
 */
#define VR_MAX_HEADER 64

/**
 * The most that `max_header` can be.
 */
#define VR_LONGEST_HEADER 256

/**
 * The most parts in a list of buffers.
 */
#define VR_MAX_PARTS 256

/**
 * The reactor has a pinned thread of its own.
 */
#define VR_MODE_THREAD 0

/**
 * The client's own rings drive the reactor whenever they submit, peek or wait.
 */
#define VR_MODE_EMBEDDED 1

/**
 * The reactor is in `verbring daemon`.
 */
#define VR_MODE_DAEMON 2

/**
 * In the completion of an operation that concerns no connection.
 */
#define VR_CONNECTION_NONE 0

/**
 * The client itself, for one-sided operations on its own regions.
 */
#define VR_CONNECTION_LOCAL 18446744073709551615ull

/**
 * The operation failed: see `result`.
 */
#define VR_EVENT_FAILED 0

/**
 * It is done.
 */
#define VR_EVENT_DONE 1

/**
 * A call was answered, with a body of `value` bytes.
 */
#define VR_EVENT_REPLY 2

/**
 * A peer made a call; answer `request` with vr_op_reply().
 */
#define VR_EVENT_REQUEST 3

/**
 * A peer sent a one-way message.
 */
#define VR_EVENT_MESSAGE 4

/**
 * `value` is the word that an atomic operation found, or how many operations were cancelled.
 */
#define VR_EVENT_VALUE 5

/**
 * A listener is up; vr_completion_text() gives its addresses, with any port 0 filled in.
 */
#define VR_EVENT_LISTENING 6

/**
 * A peer wants to connect; accept or reject `connection`.
 */
#define VR_EVENT_INCOMING 7

/**
 * The connection is open.
 */
#define VR_EVENT_CONNECTED 8

/**
 * The connection ended for `reason`, after all that had arrived was delivered. Unless it
 * reconnects, it needs no close.
 */
#define VR_EVENT_DISCONNECTED 9

/**
 * A buffer is exposed; keep it so with vr_completion_take_region().
 */
#define VR_EVENT_EXPOSED 10

/**
 * Enough replicas of a fan-out have replied; see `replied` and `failed`.
 */
#define VR_EVENT_QUORUM 11

/**
 * Memory was added; see vr_completion_take_memory().
 */
#define VR_EVENT_MEMORY_ADDED 12

/**
 * A message with a body of `value` bytes waits to be placed or declined; see vr_completion_offer().
 */
#define VR_EVENT_OFFER 13

/**
 * Spin, give way when the core is shared, and sleep after a quiet spell.
 */
#define VR_IDLE_ADAPTIVE 0

/**
 * Spin, and never leave user space. Needs a core of its own.
 */
#define VR_IDLE_BUSY 1

/**
 * Sleep at once.
 */
#define VR_IDLE_SLEEP 2

/**
 * Peers reach large messages through memory windows on verbs; on shm, a peer of the same user
 * may read the pool.
 */
#define VR_BULK_AUTO 0

/**
 * Peers reach no memory: everything is copied through frames.
 */
#define VR_BULK_FRAGMENTS 1

/**
 * As VR_BULK_AUTO, but verbs peers get a key that reads the whole pool. For trusted fabrics.
 */
#define VR_BULK_POOL_KEY 2

/**
 * A NIC may use PCIe relaxed ordering for what a completion on this side announces, and never
 * for a peer's one-sided writes.
 */
#define VR_RELAXED_ORDERING_AUTO 0

/**
 * It may not use it.
 */
#define VR_RELAXED_ORDERING_OFF 1

/**
 * It may for peers' writes too. Two writes to the same bytes may then land in either order, even
 * if the first had completed, unless a message came between them.
 */
#define VR_RELAXED_ORDERING_ON 2

/**
 * An argument or setting is not valid.
 */
#define VR_ERROR_INVALID_INPUT -EINVAL

/**
 * Over a size limit.
 */
#define VR_ERROR_TOO_LARGE -EMSGSIZE

/**
 * No buffer is free for now.
 */
#define VR_ERROR_EXHAUSTED -ENOBUFS

/**
 * The ring has no free slot for now.
 */
#define VR_ERROR_RING_FULL -EBUSY

/**
 * The deadline passed.
 */
#define VR_ERROR_TIMED_OUT -ETIMEDOUT

/**
 * The operation was cancelled.
 */
#define VR_ERROR_CANCELLED -ECANCELED

/**
 * Nobody is listening there.
 */
#define VR_ERROR_REFUSED -ECONNREFUSED

/**
 * The peer's application rejected the connection, or failed the call.
 */
#define VR_ERROR_REJECTED -ECONNABORTED

/**
 * The address cannot be reached.
 */
#define VR_ERROR_UNREACHABLE -EHOSTUNREACH

/**
 * The address is taken.
 */
#define VR_ERROR_ADDRESS_IN_USE -EADDRINUSE

/**
 * This host lacks the device or library.
 */
#define VR_ERROR_UNAVAILABLE -ENODEV

/**
 * Not permitted for this user.
 */
#define VR_ERROR_PERMISSION_DENIED -EPERM

/**
 * The connection has ended, or is another client's.
 */
#define VR_ERROR_UNKNOWN_CONNECTION -ENOTCONN

/**
 * The connection was closed in good order.
 */
#define VR_ERROR_CLOSED -ESHUTDOWN

/**
 * The peer died or stopped answering.
 */
#define VR_ERROR_PEER_LOST -ECONNRESET

/**
 * The other side broke the protocol.
 */
#define VR_ERROR_PROTOCOL -EPROTO

/**
 * The two sides share no version.
 */
#define VR_ERROR_VERSION_MISMATCH -EPROTONOSUPPORT

/**
 * A configured limit was reached.
 */
#define VR_ERROR_LIMIT_REACHED -EDQUOT

/**
 * No such region on this connection.
 */
#define VR_ERROR_UNKNOWN_REGION -ENOKEY

/**
 * Outside the region, memory or buffer, or not aligned.
 */
#define VR_ERROR_OUT_OF_RANGE -ERANGE

/**
 * The region was not exposed with that right.
 */
#define VR_ERROR_ACCESS_DENIED -EACCES

/**
 * Too few replicas of a fan-out answered.
 */
#define VR_ERROR_NO_QUORUM -ENOLINK

/**
 * The reactor has stopped.
 */
#define VR_ERROR_DETACHED -EOWNERDEAD

/**
 * The operating system or device reported an error.
 */
#define VR_ERROR_SYSTEM -EIO

/**
 * A handle is null, dropped, given away or of another type.
 */
#define VR_ERROR_BAD_HANDLE -EBADF

/**
 * There is no completion yet. This alone leaves vr_last_error() as it was.
 */
#define VR_ERROR_EMPTY -EAGAIN

/**
 * A bug in the library. Drop the handle that was in use.
 */
#define VR_ERROR_PANIC -ENOTRECOVERABLE

/**
 * For a send: completes only once the message is in the peer application's ring.
 */
#define VR_OP_RECEIPT 1

/**
 * For a connect: dials until it succeeds, and again whenever the connection is lost. It becomes
 * multishot, and reports each VR_EVENT_CONNECTED and VR_EVENT_DISCONNECTED. A timeout covers the
 * first connection only.
 */
#define VR_OP_RECONNECT 2

/**
 * For a listen: shares the addresses with other clients of the runtime or daemon that do too. One that
 * leaves a peer undecided for a second is passed over for a minute, or until it next accepts or rejects.
 */
#define VR_OP_GROUP 4

/**
 * Records where the operation spends its time; see vr_ring_timing().
 */
#define VR_OP_RECORD_TIMING 8

/**
 * For a fan-out: goes on until every replica's call has ended, and reports each. The verdict comes
 * with `more` set once it is certain, if calls are left, and again as the final completion.
 */
#define VR_OP_EVERY_REPLICA 16

/**
 * For a receive, or a call that has no destination: a message or reply with a body of over 8 KiB comes
 * as VR_EVENT_OFFER, with its header, and takes no room here until it is placed. Shorter bodies come as
 * usual, and so does one that was on its way in before the receive began.
 */
#define VR_OP_PLACING 32

/**
 * For a connect: uses all of its rdma and tcp addresses at once, as up to VR_MAX_PATHS paths of one
 * connection. Large bodies are striped over them, and what is under way on a path that is lost
 * completes on the others. An address that ends in `+standby` is used only while no other is up.
 */
#define VR_OP_ALL_PATHS 64

/**
 * A flush takes the bytes into their owner's memory, where every thread sees them.
 */
#define VR_FLUSH_VISIBLE 0

/**
 * And on to its disk, where they outlast a loss of power.
 */
#define VR_FLUSH_PERSISTENT 1

/**
 * The peer may read the region.
 */
#define VR_RIGHTS_READ 1

/**
 * The peer may write and flush the region.
 */
#define VR_RIGHTS_WRITE 2

/**
 * The peer may compare-and-swap and fetch-and-add in the region.
 */
#define VR_RIGHTS_ATOMIC 4

/**
 * All three.
 */
#define VR_RIGHTS_ALL 7

/**
 * The most connections of one fan-out.
 */
#define VR_MAX_REPLICAS 32

/**
 * The most addresses that one connection uses at once.
 */
#define VR_MAX_PATHS 8

/**
 * A body or destination: a page-aligned buffer of the pool, a shared one, a slice of added
 * memory, wrapped bytes of your own, or a list of those. Submitting it gives it away: neither the handle nor its bytes may
 * be used again, and the completion offers it back under a new handle.
 */
typedef struct vr_buf vr_buf;

/**
 * Calls to one server, from any number of threads, over a connection that is made when it is first
 * needed and again whenever it is lost.
 */
typedef struct vr_channel vr_channel;

/**
 * An attachment to a reactor: a pool, rings, and connections that any of its rings may use.
 */
typedef struct vr_client vr_client;

/**
 * One reactor, which the application drives. Its clients' rings do not drive it.
 */
typedef struct vr_context vr_context;

/**
 * Memory that the application has added, which operations can send from and fill.
 * vr_completion_take_memory() gives it.
 */
typedef struct vr_memory vr_memory;

/**
 * An exposed buffer, which a peer may change at any time. vr_completion_take_region() gives it.
 */
typedef struct vr_region vr_region;

/**
 * A submission queue and a completion queue, lock-free, for one thread at a time.
 */
typedef struct vr_ring vr_ring;

/**
 * Reactors on pinned threads, one for each CPU.
 */
typedef struct vr_runtime vr_runtime;

/**
 * Accepts every peer, however busy it is, and gives each call and one-way message to a worker thread.
 * It receives from all of its client's connections, so a client has one server at a time.
 */
typedef struct vr_server vr_server;

/**
 * A ring that any number of threads use at once. Each sleeps until its own operation is done,
 * and waits its turn when the ring is full. It has one thread of its own, which sleeps too, and
 * which keeps an embedded reactor going.
 */
typedef struct vr_shared_ring vr_shared_ring;

/**
 * Gives a ring a completion from any thread, so that one wait serves for the network and for the
 * program's own threads. The ring hears of it through vr_op_wakeups().
 */
typedef struct vr_waker vr_waker;

/**
 * Names a connection of one client. It is checked on every use, and needs no freeing.
 */
typedef uint64_t vr_connection;

/**
 * Names a call that waits for its reply. Copy it, and reply at any time from any ring.
 */
typedef struct vr_request {
    /**
     * Means nothing to the application.
     */
    uint64_t bits[3];
} vr_request;

/**
 * The end of an operation, or one event of a multishot one. It is the library's, and may gain
 * fields. It and its pointers last until vr_ring_advance() or vr_completion_drop(), which also
 * drop whatever was not taken out of it. Ignore events that you do not know.
 */
typedef struct vr_completion {
    /**
     * As given in the entry.
     */
    uint64_t user_data;
    /**
     * The connection concerned, or VR_CONNECTION_NONE.
     */
    vr_connection connection;
    /**
     * 0, or a VR_ERROR_ code; vr_completion_text() has the detail.
     */
    int32_t result;
    /**
     * VR_EVENT_: what happened.
     */
    uint32_t event;
    /**
     * Whether the operation goes on. Each has exactly one completion without it, and that is last.
     */
    bool more;
    /**
     * For a failure: false if nothing left this side, so that it is safe to retry. True if it
     * may have taken effect, or still may.
     */
    bool outcome_unknown;
    /**
     * For VR_EVENT_DISCONNECTED: a VR_ERROR_ code, VR_ERROR_CLOSED if it was in good order.
     */
    int32_t reason;
    /**
     * The header that came from the peer, aligned for any integer. Never null.
     */
    const void *header;
    /**
     * The length of `header`.
     */
    size_t header_len;
    /**
     * The body that came from the peer; null if it was empty or went to a destination. Once it
     * is taken, this lasts only as long as its buffer is yours.
     */
    const void *body;
    /**
     * The length of `body`.
     */
    size_t body_len;
    /**
     * For VR_EVENT_REPLY, VR_EVENT_VALUE and VR_EVENT_OFFER.
     */
    uint64_t value;
    /**
     * For VR_EVENT_REQUEST.
     */
    struct vr_request request;
    /**
     * For VR_EVENT_QUORUM: bit n is set if replica n has replied.
     */
    uint32_t replied;
    /**
     * For VR_EVENT_QUORUM: bit n is set if the call to replica n has failed.
     */
    uint32_t failed;
    /**
     * The library's.
     */
    uint64_t holder;
} vr_completion;

/**
 * The settings of one client. Start from vr_config_default() and change fields.
 */
typedef struct vr_config {
    /**
     * The size of this struct, as the caller was compiled with it.
     */
    size_t size;
    /**
     * Names the client in statistics: at most 255 bytes, or null.
     */
    const char *name;
    /**
     * The largest body, 8 KiB to 1 GiB. Two ends agree on the lower. Default 16 MiB.
     */
    size_t max_message;
    /**
     * Connections at once. Default 256.
     */
    size_t max_connections;
    /**
     * Rings at once. Default 8.
     */
    size_t max_rings;
    /**
     * Operations in flight on one ring; work that is passed on, replies, cancels and closes have
     * more. Default 4,096.
     */
    size_t ring_depth;
    /**
     * Regions exposed at once on one connection. Default 32.
     */
    size_t max_regions;
    /**
     * The send arena: at least twice `max_message`. Default 64 MiB.
     */
    size_t send_bytes;
    /**
     * The receive arena for bodies over 8 KiB: at least twice `max_message`. Default 48 MiB.
     */
    size_t receive_bytes;
    /**
     * 8 KiB receive buffers beyond each connection's own one. Default 1,760.
     */
    size_t small_buffers;
    /**
     * The most messages that one peer may have on their way here. Default 128.
     */
    size_t credits;
    /**
     * The longest that this side may stay silent before peers give it up. An embedded reactor
     * must be driven well within it. Default 4 s.
     */
    uint64_t keepalive_ns;
    /**
     * How long a peer may hold a buffer that it was told to let go, how long a close without a
     * timeout may take, and how long a reply waits for room. Default 10 s.
     */
    uint64_t grace_ns;
    /**
     * How long each address gets to answer, and a connection to be accepted. Default 10 s.
     */
    uint64_t handshake_timeout_ns;
    /**
     * The local IP address that rdma and tcp connect from, or null.
     */
    const char *source_address;
    /**
     * The CPU of the reactor in VR_MODE_THREAD. Default -1: the last of the process's CPUs that
     * has no reactor, or none if all have one.
     */
    int32_t cpu;
    /**
     * The IP type of service for rdma and tcp, 0 to 255. Default -1: the system's.
     */
    int32_t type_of_service;
    /**
     * VR_IDLE_: how vr_ring_wait() waits, and how the reactor in VR_MODE_THREAD idles.
     */
    uint32_t idle;
    /**
     * VR_BULK_: how much memory peers may reach.
     */
    uint32_t bulk;
    /**
     * Non-zero: back the pool with huge pages where the host has them. Default 0.
     */
    uint16_t huge_pages;
    /**
     * Non-zero: talk to other users over shm. They never see the pool. Default 0.
     */
    uint16_t shm_any_user;
    /**
     * Non-zero: use a shared receive queue where the device has one. Default 1.
     */
    uint16_t shared_receive_queue;
    /**
     * Zero.
     */
    uint16_t reserved;
    /**
     * Non-zero: keep four more `max_message` of receive room for work that is passed on. Without
     * it, peers that forward to each other can wait for ever. Default 1.
     */
    uint32_t forwarding;
    /**
     * Non-zero: pin the reactor of VR_MODE_THREAD to no CPU. Default 0.
     */
    uint32_t unpinned;
    /**
     * A NIC waits 4.096 us times 2 to this power for an acknowledgement before it sends again:
     * 1 to 31, as in `ibv_qp_attr`. Not on iWARP. Default 17, which is 537 ms.
     */
    uint16_t ack_timeout;
    /**
     * How often a NIC sends again before it gives the peer up, 0 to 7. The dialler's number holds
     * for both ends. Not on iWARP. Default 6.
     */
    uint16_t retry_count;
    /**
     * VR_RELAXED_ORDERING_: where a NIC may use PCIe relaxed ordering.
     */
    uint32_t relaxed_ordering;
    /**
     * Both ends of every connection must prove that they know it: one line of 32 to 1,024
     * printable ASCII characters. Default null, which admits whoever reaches a listener.
     */
    const char *secret;
    /**
     * Or the path of a file with it, which others cannot read.
     */
    const char *secret_file;
    /**
     * Listeners accept this one too, so that the first can be changed host by host. Or null.
     */
    const char *second_secret;
    /**
     * Or the path of a file with that.
     */
    const char *second_secret_file;
    /**
     * With any `tls_` field set, every connection must be TLS 1.3, and so every address tcp://.
     * This PEM file has the authorities to trust. Needed to connect, and for `tls_mutual`.
     */
    const char *tls_ca_file;
    /**
     * This side's certificate, then any intermediate ones. Needed to listen, and to connect to a
     * listener with `tls_mutual`.
     */
    const char *tls_certificate_file;
    /**
     * Its private key, with no passphrase, in a file that others cannot read.
     */
    const char *tls_key_file;
    /**
     * The name that a listener's certificate must have. Default null: the address's host.
     */
    const char *tls_server_name;
    /**
     * Non-zero: listeners admit only peers with a certificate from `tls_ca_file`. Default 0.
     */
    uint64_t tls_mutual;
    /**
     * The longest header of a message, VR_MAX_HEADER to VR_LONGEST_HEADER. Two ends agree on the lower.
     */
    size_t max_header;
    /**
     * How long one path of several may be silent, while another is not, before it is given up. The
     * lower of the two ends' holds, and at most a quarter of `grace_ns`. Default 1 s.
     */
    uint64_t path_timeout_ns;
} vr_config;

/**
 * The facts of a connection, every fallback among them. Text that does not fit is cut.
 */
typedef struct vr_connection_info {
    /**
     * The size of this struct, as the caller was compiled with it.
     */
    size_t size;
    /**
     * The largest body that both ends accept; 0 until the connection is accepted.
     */
    size_t max_message;
    /**
     * The enhanced connection establishment options that both NICs agreed on, or -1.
     */
    int64_t ece;
    /**
     * 1 if receives come from a shared receive queue.
     */
    uint64_t shared_receive_queue;
    /**
     * "rdma", "shm" or "tcp".
     */
    char transport[16];
    /**
     * How large messages leave: "fragments", "shared_pool", "window" or "pool_key".
     */
    char bulk_path[16];
    /**
     * The RDMA device; empty on other links.
     */
    char device[64];
    /**
     * The address that was reached, or where an incoming connection came from.
     */
    char peer[320];
    /**
     * Why earlier addresses of the list were passed over; empty if the first one worked.
     */
    char passed_over[1024];
    /**
     * The longest header that both ends accept; 0 until the connection is accepted.
     */
    size_t max_header;
    /**
     * How many paths it has for vr_client_path_info(); 0 unless it was made with VR_OP_ALL_PATHS.
     */
    size_t paths;
} vr_connection_info;

/**
 * Names a large message whose body is still with its sender; see VR_OP_PLACING. Copy it, and answer
 * it once, from any ring, with vr_op_place() or vr_op_decline().
 */
typedef struct vr_offer {
    /**
     * Means nothing to the application.
     */
    uint64_t bits[3];
} vr_offer;

/**
 * The settings of a context, or of every context of a runtime. Start from
 * vr_context_config_default() and change fields.
 */
typedef struct vr_context_config {
    /**
     * The size of this struct, as the caller was compiled with it.
     */
    size_t size;
    /**
     * A runtime has one reactor thread for each of these CPUs. Default: one, chosen as for
     * `vr_config.cpu`.
     */
    const size_t *cpus;
    /**
     * How many `cpus` there are.
     */
    size_t cpus_len;
    /**
     * The most that all clients' footprints may add up to. Default 0: no bound.
     */
    size_t memory;
    /**
     * VR_IDLE_: what a reactor does when it has no work.
     */
    uint32_t idle;
    /**
     * Zero.
     */
    uint32_t reserved;
    /**
     * Non-zero: pin a runtime's threads to no CPU. Default 0.
     */
    uint64_t unpinned;
} vr_context_config;

/**
 * One operation. Prepare it with a vr_op_ function, which clears it, and then set any of the
 * fields above `opcode`. Those functions ignore a null entry. An option that means nothing to an
 * operation fails it.
 */
typedef struct vr_op {
    /**
     * Comes back in each of the operation's completions.
     */
    uint64_t user_data;
    /**
     * Fails the operation with VR_ERROR_TIMED_OUT after this long; 0 for never.
     */
    uint64_t timeout_ns;
    /**
     * Bytes that need no buffer: up to `max_header` for a message, and VR_MAX_HEADER for a connect,
     * accept or reject.
     * They are copied on submission. They may lie in the header of the ring's shown completion,
     * if the entry was unprepared or a nop until that was shown: vr_ring_advance() then copies them.
     */
    const void *header;
    /**
     * The length of `header`.
     */
    size_t header_len;
    /**
     * The body of a message, or null. Submission gives it away.
     */
    struct vr_buf *body;
    /**
     * Where a call's reply goes instead of a new buffer, or null. Submission gives it away.
     */
    struct vr_buf *destination;
    /**
     * VR_OP_ flags.
     */
    uint32_t flags;
    /**
     * The library's, as is the rest.
     */
    uint32_t opcode;
    /**
     * The library's.
     */
    vr_connection connection;
    /**
     * The library's.
     */
    const void *subject;
    /**
     * The library's.
     */
    uint64_t numbers[4];
    /**
     * Room for later options: zero.
     */
    uint64_t reserved[3];
} vr_op;

/**
 * One path of a connection that was made with VR_OP_ALL_PATHS. Text that does not fit is cut.
 */
typedef struct vr_path_info {
    /**
     * The size of this struct, as the caller was compiled with it.
     */
    size_t size;
    /**
     * 1 if it is used only while no other kind of path is up.
     */
    uint64_t standby;
    /**
     * How often it was lost.
     */
    uint64_t losses;
    /**
     * Those that were sent again included.
     */
    uint64_t bytes_sent;
    /**
     * Likewise.
     */
    uint64_t bytes_received;
    /**
     * Bytes a second while it has large bodies to carry, as last measured; 0 before that.
     */
    uint64_t send_rate;
    /**
     * The same for the other direction.
     */
    uint64_t receive_rate;
    /**
     * "connecting", "up", "down" or "wrong_server".
     */
    char state[16];
    /**
     * The RDMA device; empty on tcp.
     */
    char device[64];
    /**
     * The address that is dialled, or where it last came from; empty if it has never come.
     */
    char peer[320];
    /**
     * Why it is not up.
     */
    char cause[512];
} vr_path_info;

/**
 * Where an operation with VR_OP_RECORD_TIMING spent its time.
 */
typedef struct vr_timing {
    /**
     * The size of this struct, as the caller was compiled with it.
     */
    size_t size;
    /**
     * From its submission until the reactor took it.
     */
    uint64_t submission_ring_ns;
    /**
     * In the reactor, on the wire and at the peer.
     */
    uint64_t in_flight_ns;
    /**
     * From its completion until the application saw it.
     */
    uint64_t completion_ring_ns;
} vr_timing;

/**
 * What the peer of a connection has proved.
 */
typedef struct vr_connection_security {
    /**
     * The size of this struct, as the caller was compiled with it.
     */
    size_t size;
    /**
     * 1 if both ends proved that they know a secret.
     */
    uint32_t secret;
    /**
     * 1 if it is carried by TLS.
     */
    uint32_t tls;
    /**
     * Whom the peer's certificate names, never cut: its first alternative name of the kinds
     * "DNS:node1", "URI:spiffe://a/b" and "IP:192.0.2.1", or else its subject, as in
     * "CN=node1,O=Acme". Empty if it showed none.
     */
    char identity[256];
} vr_connection_security;

/**
 * What a handler fills in. It is the library's, may gain fields, and starts empty.
 */
typedef struct vr_reply {
    /**
     * Room for the header, aligned for any integer. Write to it; do not change the pointer.
     */
    void *header;
    /**
     * How much room that is: at least VR_LONGEST_HEADER. The connection may take less.
     */
    size_t header_room;
    /**
     * The length of the header.
     */
    size_t header_len;
    /**
     * The body, or null. It is given away, even if the handler fails.
     */
    struct vr_buf *body;
} vr_reply;

/**
 * Serves a VR_EVENT_REQUEST or VR_EVENT_MESSAGE, which lasts until it returns. It returns null for
 * success. Any text fails the call with VR_ERROR_REJECTED, and its first VR_MAX_HEADER bytes go to the
 * caller; the text has to outlive the return, as a literal and vr_last_error() do.
 *
 * What it runs on a shared ring or a channel counts as this request's work, as with vr_op_within(),
 * and its calls end by vr_completion_deadline_ns(). See also vr_client_is_cancelled(). It has 8 MiB of stack.
 */
typedef const char *(*vr_handler)(struct vr_completion *request,
                                  struct vr_reply *reply,
                                  void *argument);

/**
 * Says that wrapped bytes are the application's again. It runs once, on the thread that drops their
 * handle or reaps their operation, or on one of the library's after the client is dropped. It must
 * not call the library.
 */
typedef void (*vr_release)(void *argument);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * A buffer of `len` bytes from the client's pool, lock-free. VR_ERROR_EXHAUSTED means "not now",
 * and VR_ERROR_TOO_LARGE "never".
 */
int vr_pool_alloc(const struct vr_client *client, size_t len, struct vr_buf **buf);

/**
 * As vr_pool_alloc(), but may use the room that is kept for replies.
 */
int vr_pool_alloc_reply(const struct vr_client *client, size_t len, struct vr_buf **buf);

/**
 * A buffer that holds a copy of `len` bytes.
 */
int vr_pool_copy(const struct vr_client *client,
                 const void *bytes,
                 size_t len,
                 struct vr_buf **buf);

/**
 * The bytes of the send arena that are allocated now.
 */
int64_t vr_pool_in_use(const struct vr_client *client);

/**
 * 1 if the pool lies in huge pages, else 0.
 */
int vr_pool_has_huge_pages(const struct vr_client *client);

/**
 * 1 if wrapped bytes are copied through the send arena, since the reactor is a daemon's, else 0.
 * Submitting them can then fail with VR_ERROR_EXHAUSTED.
 */
int vr_pool_copies_heap(const struct vr_client *client);

/**
 * The bytes, which must not be written if the buffer is shared or const. Null for a bad handle, a list or
 * a slice of added memory.
 */
void *vr_buf_data(struct vr_buf *buf);

/**
 * The length in bytes, of all parts.
 */
int64_t vr_buf_len(const struct vr_buf *buf);

/**
 * Shortens wrapped bytes, or a buffer of the pool that is not shared, to at most `len` bytes.
 */
int vr_buf_truncate(struct vr_buf *buf, size_t len);

/**
 * Makes a buffer of the pool read-only, so that vr_shared_buf_slice() can give it more owners. One
 * that is shared already stays so.
 */
int vr_buf_share(struct vr_buf *buf);

/**
 * Another owner of all or part of a shared buffer. It copies nothing.
 */
int vr_shared_buf_slice(const struct vr_buf *shared,
                        size_t offset,
                        size_t len,
                        struct vr_buf **slice);

/**
 * Makes a shared buffer writable again, if this is its last owner and starts where it does.
 */
int vr_shared_buf_into_buf(struct vr_buf *shared);

/**
 * Gives `part` away to the end of `list`, which any buffer can become. A list is one run of
 * bytes to the peer. It allocates as it grows, and keeps its room when it is popped.
 */
int vr_buf_push(struct vr_buf *list, struct vr_buf *part);

/**
 * Takes the last part off a list. An empty list is still to be dropped.
 */
int vr_buf_pop(struct vr_buf *list, struct vr_buf **part);

/**
 * Sends a buffer home, from any thread.
 */
int vr_buf_drop(struct vr_buf *buf);

/**
 * Takes a list of addresses, as vr_op_connect() does. Nothing is dialled until it is used.
 */
int vr_channel_new(const struct vr_shared_ring *ring,
                   const char *addresses,
                   struct vr_channel **channel);

/**
 * As vr_channel_new(), for a connection with VR_OP_ALL_PATHS.
 */
int vr_channel_new_all_paths(const struct vr_shared_ring *ring,
                             const char *addresses,
                             struct vr_channel **channel);

/**
 * Makes a call, with a `body` that is given away or null, and waits for its end. On 0, look at the
 * completion's `result`, and let go of it with vr_completion_drop(). On an error, the body is still
 * yours.
 *
 * The call waits for the connection until its timeout, and then fails with why there is none. With a
 * timeout of 0 only that wait is bounded, by `handshake_timeout_ns` for each entry of its list.
 * A call that a draining or lost
 * server never saw goes on the next connection. None is ever sent twice.
 */
int vr_channel_call(const struct vr_channel *channel,
                    const void *header,
                    size_t header_len,
                    struct vr_buf *body,
                    uint64_t timeout_ns,
                    struct vr_completion **completion);

/**
 * Waits, as a call does, until it is connected, and gives the handle for any other operation. That
 * stays the same when it reconnects.
 */
int vr_channel_connect(const struct vr_channel *channel,
                       uint64_t timeout_ns,
                       vr_connection *connection);

/**
 * Starts closing its connection in good order. No other thread may be in a call on it.
 */
int vr_channel_drop(struct vr_channel *channel);

/**
 * Attaches to a reactor, sizing and faulting in the pool. `socket` is the daemon's path for
 * VR_MODE_DAEMON, and otherwise null. A null `config` means the defaults.
 */
int vr_client_attach(uint32_t mode,
                     const char *socket,
                     const struct vr_config *config,
                     struct vr_client **client);

/**
 * Gives the handle up. The client detaches, cutting its connections, once its rings are dropped
 * too; vr_op_shutdown() closes them in good order first.
 */
int vr_client_drop(struct vr_client *client);

/**
 * 1 until the reactor stops, then 0.
 */
int vr_client_is_attached(const struct vr_client *client);

/**
 * 1 if the caller has given the request up or is gone, so that a reply would be dropped. 0 is
 * only advice: the news may be on its way, have been crowded out, or be over five minutes old.
 * It is 0 for the empty request of a one-way message.
 */
int vr_client_is_cancelled(const struct vr_client *client, struct vr_request request);

/**
 * Describes a connection that is open or incoming. `size` is sizeof *info.
 */
int vr_client_connection_info(const struct vr_client *client,
                              vr_connection connection,
                              struct vr_connection_info *info,
                              size_t size);

/**
 * Writes the counters of the client and its reactor as JSON. Like snprintf(), it writes at most
 * `size` bytes with the NUL, and returns the length of the whole text.
 */
int64_t vr_client_stats(const struct vr_client *client, char *json, size_t size);

/**
 * One printable line: the cause and remedy of a failure or disconnection, or a listener's
 * addresses. Empty for anything else, and for a bad completion.
 */
const char *vr_completion_text(struct vr_completion *completion);

/**
 * For VR_EVENT_REQUEST, VR_EVENT_MESSAGE and VR_EVENT_OFFER, how many hops lie behind it; otherwise 0.
 */
int vr_completion_level(struct vr_completion *completion);

/**
 * The offer of VR_EVENT_OFFER.
 */
int vr_completion_offer(struct vr_completion *completion, struct vr_offer *offer);

/**
 * For a VR_EVENT_REQUEST whose call has a timeout: when its caller gives up, in nanoseconds of
 * CLOCK_MONOTONIC. Otherwise 0. It is late by the time that the call took to get here.
 */
int64_t vr_completion_deadline_ns(struct vr_completion *completion);

/**
 * Takes the body that came from the peer, to keep it or to send it on without a copy.
 */
int vr_completion_take_body(struct vr_completion *completion, struct vr_buf **body);

/**
 * Takes the operation's own body back. It is there after success, but for a fan-out that ends
 * early or has a call with `outcome_unknown`, and after a failure without `outcome_unknown`. Otherwise a peer may still be using it,
 * and it goes home by itself.
 */
int vr_completion_take_sent(struct vr_completion *completion,
                            struct vr_buf **sent);

/**
 * Takes the operation's destination back, on the same terms.
 */
int vr_completion_take_destination(struct vr_completion *completion, struct vr_buf **destination);

/**
 * Takes the region of VR_EVENT_EXPOSED. One that is not taken is revoked.
 */
int vr_completion_take_region(struct vr_completion *completion, struct vr_region **region);

/**
 * Takes the memory of VR_EVENT_MEMORY_ADDED. Always take it: without its handle it cannot be removed
 * until the client is dropped.
 */
int vr_completion_take_memory(struct vr_completion *completion,
                              struct vr_memory **memory);

/**
 * Lets go of a completion that a shared ring or a channel returned. Dropping it twice is detected only until
 * its place is used again.
 */
int vr_completion_drop(struct vr_completion *completion);

/**
 * Fills in the defaults: vr_config_default(&config, sizeof config).
 */
int vr_config_default(struct vr_config *config, size_t size);

/**
 * Checks every setting, and returns the bytes of memory that such a client takes.
 */
int64_t vr_config_footprint(const struct vr_config *config);

/**
 * Fills in the defaults: vr_context_config_default(&config, sizeof config).
 */
int vr_context_config_default(struct vr_context_config *config, size_t size);

/**
 * A null `config` means the defaults.
 */
int vr_context_new(const struct vr_context_config *config, struct vr_context **context);

/**
 * Makes a client of this context. A null `config` means the defaults.
 */
int vr_context_attach(struct vr_context *context,
                      const struct vr_config *config,
                      struct vr_client **client);

/**
 * Gives the reactor one turn, without waiting. Returns 1 if there was work, else 0.
 */
int vr_context_poll(struct vr_context *context);

/**
 * Returns 1 if it is now safe to sleep until the context's fd is readable. On 0, poll and arm
 * again.
 */
int vr_context_arm(struct vr_context *context);

/**
 * The one fd to watch for reading, level- or edge-triggered; it covers the timers too. Never
 * read or close it.
 */
int vr_context_fd(struct vr_context *context);

/**
 * Drives the reactor until vr_context_stop_loop(). The context stays usable.
 */
int vr_context_run_loop(struct vr_context *context);

/**
 * Ends the present run of the loop, or else the next. Safe from any thread or signal handler,
 * whatever the context is doing. Once the loop has ended, its thread may drop the context at once.
 */
int vr_context_stop_loop(const struct vr_context *context);

/**
 * Makes the context's fd readable. Safe wherever vr_context_stop_loop() is. vr_context_poll() takes the
 * wake-up, and so does a vr_context_arm() that returns 0: after either, look for your own work again.
 */
int vr_context_wake(const struct vr_context *context);

/**
 * As vr_client_stats(), for all the context's clients.
 */
int64_t vr_context_stats(struct vr_context *context, char *json, size_t size);

/**
 * Lets operations finish and closes every connection, then drops the context, even on
 * VR_ERROR_TIMED_OUT.
 */
int vr_context_shutdown(struct vr_context *context, uint64_t timeout_ns);

/**
 * Stops at once; operations fail with VR_ERROR_DETACHED.
 */
int vr_context_drop(struct vr_context *context);

/**
 * A null `config` means the defaults.
 */
int vr_runtime_start(const struct vr_context_config *config, struct vr_runtime **runtime);

/**
 * How many reactors there are.
 */
int vr_runtime_reactors(const struct vr_runtime *runtime);

/**
 * Makes a client of the reactor that has the fewest. A null `config` means the defaults.
 */
int vr_runtime_attach(const struct vr_runtime *runtime,
                      const struct vr_config *config,
                      struct vr_client **client);

/**
 * Makes a client of one reactor, counted from 0.
 */
int vr_runtime_attach_to(const struct vr_runtime *runtime,
                         size_t reactor,
                         const struct vr_config *config,
                         struct vr_client **client);

/**
 * As vr_client_stats(), for all the runtime's reactors and clients.
 */
int64_t vr_runtime_stats(const struct vr_runtime *runtime, char *json, size_t size);

/**
 * As vr_context_shutdown(), for every reactor.
 */
int vr_runtime_shutdown(struct vr_runtime *runtime, uint64_t timeout_ns);

/**
 * Stops the reactors at once; operations fail with VR_ERROR_DETACHED.
 */
int vr_runtime_drop(struct vr_runtime *runtime);

/**
 * The cause and remedy of this thread's last failed call, in one printable line. Never null; the
 * text changes at the thread's next failure, or when it submits an entry that is refused.
 */
const char *vr_last_error(void);

/**
 * The library's version, such as "0.2.0".
 */
const char *vr_version(void);

/**
 * Sends the log, which tells of fallbacks and lost peers and is otherwise dropped, to `write`,
 * a line at a time with its syslog priority and `argument`. Any thread may call it, and it must
 * not call the library. Once a process.
 */
int vr_log_to(void (*write)(int priority, const char *line, void *argument), void *argument);

/**
 * Does nothing, through the reactor: VR_EVENT_DONE.
 */
void vr_op_nop(struct vr_op *op);

/**
 * Listens on every address of a list such as "shm://a,rdma://host:1,tcp://host:1". Multishot:
 * VR_EVENT_LISTENING, then VR_EVENT_INCOMING for each peer, until it is cancelled.
 */
void vr_op_listen(struct vr_op *op, const char *addresses);

/**
 * Accepts an incoming connection: VR_EVENT_CONNECTED. The header goes to the peer.
 */
void vr_op_accept(struct vr_op *op, vr_connection connection);

/**
 * Rejects an incoming connection: VR_EVENT_DONE. The header goes to the peer.
 */
void vr_op_reject(struct vr_op *op, vr_connection connection);

/**
 * Connects to the first address of a list that works: VR_EVENT_CONNECTED. The header goes to the
 * peer, and the header of its accept or reject comes back.
 */
void vr_op_connect(struct vr_op *op, const char *addresses);

/**
 * Lets this side's operations on a connection finish, and the calls that the application has
 * received, and closes it: VR_EVENT_DONE. All else fails as not sent. At its timeout, or after
 * `grace_ns` without one, it cuts the connection.
 */
void vr_op_close(struct vr_op *op, vr_connection connection);

/**
 * Stops the client's listeners, closes all its connections and ends its receives: VR_EVENT_DONE.
 */
void vr_op_shutdown(struct vr_op *op);

/**
 * Receives from every connection that has no receive of its own; one at a time for a client.
 * Multishot: VR_EVENT_REQUEST, VR_EVENT_MESSAGE and VR_EVENT_DISCONNECTED.
 */
void vr_op_receive(struct vr_op *op);

/**
 * As vr_op_receive(), for one connection; its final completion is VR_EVENT_DISCONNECTED. With
 * VR_CONNECTION_NONE it is vr_op_receive().
 */
void vr_op_receive_from(struct vr_op *op, vr_connection connection);

/**
 * Sends a request and waits for its reply: VR_EVENT_REPLY. Calls may overtake each other.
 */
void vr_op_call(struct vr_op *op, vr_connection connection);

/**
 * Makes the same call on `len` connections. Each one's reply or error comes with `more` set. The
 * final completion is VR_EVENT_QUORUM once `needed` have replied, or VR_ERROR_NO_QUORUM.
 */
void vr_op_fan_out(struct vr_op *op, const vr_connection *replicas, size_t len, size_t needed);

/**
 * Answers a request: VR_EVENT_DONE once the reply has left its buffers. It never fails for want
 * of a slot. If it fails, so does the call, with the cause.
 */
void vr_op_reply(struct vr_op *op, struct vr_request request);

/**
 * Fails a request in place of a reply: VR_EVENT_DONE. The call ends with VR_ERROR_REJECTED, and has
 * this entry's header in its completion.
 */
void vr_op_fail(struct vr_op *op, struct vr_request request);

/**
 * Brings the body of an offer to `into`, which is at least as long. It completes as the message itself
 * would have, with VR_EVENT_REQUEST, VR_EVENT_MESSAGE or VR_EVENT_REPLY, and with `into` as the
 * completion's destination. If it is cancelled or times out, the message fails at its sender. If `into` is
 * refused, or there is no room to take the body through, the offer stays open: place it again, or decline it.
 */
void vr_op_place(struct vr_op *op,
                 struct vr_offer offer,
                 struct vr_buf *into);

/**
 * Turns an offer down, and its body never leaves its sender: VR_EVENT_DONE. A call or one-way message
 * fails there with VR_ERROR_REJECTED, and a call has this entry's header. For a reply, it is this
 * side's call that fails.
 */
void vr_op_decline(struct vr_op *op,
                   struct vr_offer offer);

/**
 * As vr_pool_alloc(), but it waits its turn for room: VR_EVENT_DONE, with the buffer for
 * vr_completion_take_body(). One that is within a request and has no timeout fails with
 * VR_ERROR_EXHAUSTED once its level has had no room for `grace`.
 */
void vr_op_alloc(struct vr_op *op, size_t len);

/**
 * As vr_op_alloc(), but may use the room that is kept for replies, and waits for longer than `grace`.
 */
void vr_op_alloc_reply(struct vr_op *op,
                       size_t len);

/**
 * Says that an entry which has been prepared is part of serving `request`. It then has slots and
 * room that the likes of `request` cannot take, so that nodes which forward to each other never wait
 * for ever. An entry whose body is a received buffer needs no telling.
 */
void vr_op_within(struct vr_op *op,
                  struct vr_request request);

/**
 * As vr_op_within(), for a one-way message too: give it the vr_completion_level().
 */
void vr_op_within_level(struct vr_op *op, uint8_t level);

/**
 * Sends a one-way message: VR_EVENT_DONE once it has left its buffers. One-way messages from one
 * ring on one connection arrive in order, except that forwarded ones may overtake others that have been stuck
 * for 200 ms. A message is forwarded if its body is a received buffer, or with vr_op_within().
 */
void vr_op_send(struct vr_op *op,
                vr_connection connection);

/**
 * Gives a buffer of the pool, or a slice of added memory, away and opens it to the peer with
 * VR_RIGHTS_: VR_EVENT_EXPOSED. It takes a slot of the ring until it is revoked.
 */
void vr_op_expose(struct vr_op *op, vr_connection connection, struct vr_buf *buf, uint32_t rights);

/**
 * Opens the bytes of a region on one more connection, as a region of its own: VR_EVENT_EXPOSED.
 */
void vr_op_expose_again(struct vr_op *op,
                        vr_connection connection,
                        const struct vr_region *region,
                        uint32_t rights);

/**
 * Gives a region away and closes it: VR_EVENT_DONE once the peer can no longer touch it. The
 * buffer comes back as the completion's body if this ring exposed it, and the revokes of any other
 * regions of it have completed. If the entry is refused, the region is dropped, which revokes it without waiting.
 */
void vr_op_revoke(struct vr_op *op,
                  struct vr_region *region);

/**
 * Fills `into` from a peer's region: VR_EVENT_DONE, with `into` as the completion's destination.
 */
void vr_op_read(struct vr_op *op,
                vr_connection connection,
                uint64_t region,
                uint64_t offset,
                struct vr_buf *into);

/**
 * Copies `from` into a peer's region: VR_EVENT_DONE once it is there.
 */
void vr_op_write(struct vr_op *op,
                 vr_connection connection,
                 uint64_t region,
                 uint64_t offset,
                 struct vr_buf *from);

/**
 * Takes `len` bytes of a peer's region as far as `how`, a VR_FLUSH_ value, says: VR_EVENT_DONE once they
 * are there. That covers the writes that this ring submitted on the connection before it, unless they
 * fail. A region that is not on a disk refuses to be persisted, with VR_ERROR_ACCESS_DENIED.
 */
void vr_op_flush(struct vr_op *op,
                 vr_connection connection,
                 uint64_t region,
                 uint64_t offset,
                 uint64_t len,
                 uint32_t how);

/**
 * Replaces a word of a peer's region with `replacement` if it is `expected`: VR_EVENT_VALUE, the
 * word before.
 */
void vr_op_compare_swap(struct vr_op *op,
                        vr_connection connection,
                        uint64_t region,
                        uint64_t offset,
                        uint64_t expected,
                        uint64_t replacement);

/**
 * Adds to a word of a peer's region, wrapping: VR_EVENT_VALUE, the word before.
 */
void vr_op_fetch_add(struct vr_op *op,
                     vr_connection connection,
                     uint64_t region,
                     uint64_t offset,
                     uint64_t add);

/**
 * Hears of this ring's vr_waker handles; one at a time for a ring. Multishot: VR_EVENT_DONE after each
 * wake-up, or once for several, until it is cancelled. One that came before it is not lost.
 */
void vr_op_wakeups(struct vr_op *op);

/**
 * Cancels this ring's operations with that `user_data`: VR_EVENT_VALUE, how many. Each of them
 * completes first, with VR_ERROR_CANCELLED, except that a listen waits until its address is free, and
 * vr_op_add_mapping() until its pages are.
 */
void vr_op_cancel(struct vr_op *op,
                  uint64_t user_data);

/**
 * Cancels the calls, messages and one-sided operations of every ring on a connection, which
 * stays open: VR_EVENT_VALUE, how many.
 */
void vr_op_cancel_all_on(struct vr_op *op, vr_connection connection);

/**
 * Adds a memfd that is sealed with F_SEAL_SHRINK: VR_EVENT_MEMORY_ADDED. The fd stays yours, and
 * may be closed after submission. Punch no holes in it until it is removed: a NIC would keep the old pages.
 */
void vr_op_add_memory(struct vr_op *op,
                      int memfd);

/**
 * As vr_op_add_memory(), for pages that you have mapped, anonymous ones, a file or huge pages, and have
 * wrapped with vr_buf_wrap() from a page boundary on. You may go on using them. Unmap them only once
 * they are released: after their removal, and the drop of every handle to them.
 */
void vr_op_add_mapping(struct vr_op *op,
                       struct vr_buf *wrapped);

/**
 * As vr_op_add_memory(), for all of a file or block device; read-only if it was opened so. A writable
 * file's holes are allocated; a read-only one on tmpfs must have none. Cutting the file short, or failing to
 * read its disk, raises SIGBUS, or ends a tcp connection with VR_ERROR_SYSTEM.
 */
void vr_op_add_file(struct vr_op *op,
                    int file);

/**
 * As vr_op_add_memory(), for a dmabuf that can be mapped, and is coherent with the CPU.
 */
void vr_op_add_dmabuf(struct vr_op *op, int dmabuf);

/**
 * Refuses new uses of added memory: VR_EVENT_DONE once the last use has ended. The handle is
 * still to be dropped. A removal that times out or is cancelled goes on; submit another to wait for it.
 */
void vr_op_remove_memory(struct vr_op *op,
                         const struct vr_memory *memory);

/**
 * Describes the path with this `number`, which is below vr_connection_info's `paths`. They are in the
 * order of the dialler's addresses. `size` is sizeof *info.
 */
int vr_client_path_info(const struct vr_client *client,
                        vr_connection connection,
                        size_t number,
                        struct vr_path_info *info,
                        size_t size);

/**
 * As vr_client_stats(), in Prometheus's text format, under the names that
 * `verbring stats --prometheus` gives them.
 */
int64_t vr_client_prometheus(const struct vr_client *client, char *text, size_t size);

/**
 * As vr_client_prometheus(), for all the context's clients.
 */
int64_t vr_context_prometheus(struct vr_context *context, char *text, size_t size);

/**
 * As vr_client_prometheus(), for all the runtime's reactors and clients.
 */
int64_t vr_runtime_prometheus(const struct vr_runtime *runtime, char *text, size_t size);

/**
 * What the peer calls the region: send it in a message. It is never reused.
 */
int vr_region_handle(const struct vr_region *region, uint64_t *handle);

/**
 * The size in bytes.
 */
int64_t vr_region_size(const struct vr_region *region);

/**
 * Copies bytes out. A write that is under way may be seen in part.
 */
int vr_region_read_at(const struct vr_region *region, size_t offset, void *into, size_t len);

/**
 * Copies bytes in.
 */
int vr_region_write_at(const struct vr_region *region,
                       size_t offset,
                       const void *bytes,
                       size_t len);

/**
 * The word at `offset`, a multiple of 8, or null. The CPU's atomic operations on it are atomic
 * with peers' compare-and-swap and fetch-and-add. It lasts as long as the handle.
 */
uint64_t *vr_region_atomic(const struct vr_region *region, size_t offset);

/**
 * Revokes the region without waiting; its buffer goes home afterwards.
 */
int vr_region_drop(struct vr_region *region);

/**
 * The size in bytes.
 */
int64_t vr_memory_size(const struct vr_memory *memory);

/**
 * 1 if a region of it takes VR_FLUSH_PERSISTENT, since it is a shared mapping of a file on a disk.
 */
int vr_memory_is_persistent(const struct vr_memory *memory);

/**
 * 1 if the reactor is a daemon's that cannot reach it. Its bytes are then copied through the pool,
 * and it cannot be exposed.
 */
int vr_memory_is_copied(const struct vr_memory *memory);

/**
 * Names `len` bytes, at most 2 GiB, as a body or destination. To touch them, use your own mapping.
 */
int vr_memory_slice(const struct vr_memory *memory,
                    size_t offset,
                    size_t len,
                    struct vr_buf **slice);

/**
 * Gives the handle up. The runtime holds the memory until vr_op_remove_memory() has completed or
 * the client detaches.
 */
int vr_memory_drop(struct vr_memory *memory);

/**
 * Makes a ring; a client has at most `max_rings`.
 */
int vr_client_ring(const struct vr_client *client, struct vr_ring **ring);

/**
 * The next entry, to be prepared with a vr_op_ function. Null for a bad handle, or when none is
 * left of at least `ring_depth`: submit them, and reap any that failed.
 */
struct vr_op *vr_ring_entry(struct vr_ring *ring);

/**
 * Starts all prepared entries, and returns how many. Each gets exactly one final completion,
 * whatever dies. One that is not valid, or is no reply and finds `ring_depth` operations that are yet to be shown,
 * fails there and offers its buffers back.
 */
int vr_ring_submit(struct vr_ring *ring);

/**
 * Shows the next completion, or returns VR_ERROR_EMPTY. It never waits. Until vr_ring_advance(),
 * peeking and waiting show the same one. With entries prepared, a loop that peeks and advances
 * ends at what the ring holds, so that they go out soon; the next peek looks for more.
 */
int vr_ring_peek(struct vr_ring *ring, struct vr_completion **completion);

/**
 * Waits for the next completion, as the client's `idle` says; a signal does not end the wait. It
 * fails, rather than hang, if no operation is under way.
 */
int vr_ring_wait(struct vr_ring *ring, struct vr_completion **completion);

/**
 * Waits for the next completion for at most `timeout_ns`, then returns VR_ERROR_EMPTY. Once
 * the reactor has stopped and nothing is left, it returns VR_ERROR_DETACHED at once.
 */
int vr_ring_wait_for(struct vr_ring *ring, uint64_t timeout_ns, struct vr_completion **completion);

/**
 * Lets go of the completion that is shown, and of what was not taken out of it.
 */
int vr_ring_advance(struct vr_ring *ring);

/**
 * The one fd to watch for reading, level- or edge-triggered. In VR_MODE_EMBEDDED it covers the
 * reactor and its timers too. Never read or close it. Once the reactor has stopped, it stays
 * readable.
 */
int vr_ring_fd(struct vr_ring *ring);

/**
 * Returns 1 if it is now safe to sleep until the ring's fd is readable. On 0, peek until the
 * ring is empty, and arm again. Call it last before every sleep; it submits nothing.
 */
int vr_ring_arm(struct vr_ring *ring);

/**
 * Operations whose final completion has yet to be shown; a fan-out's calls count too, even those that
 * will end unreported.
 */
int vr_ring_in_flight(struct vr_ring *ring);

/**
 * The timing of the timed operation that was shown last. `size` is sizeof *timing.
 */
int vr_ring_timing(struct vr_ring *ring, struct vr_timing *timing, size_t size);

/**
 * Cancels what is under way. The buffers of entries that were never submitted are still yours.
 */
int vr_ring_drop(struct vr_ring *ring);

/**
 * For a connection that is open or incoming. `size` is sizeof *security.
 */
int vr_client_connection_security(const struct vr_client *client,
                                  vr_connection connection,
                                  struct vr_connection_security *security,
                                  size_t size);

/**
 * Listens on a list of addresses, as vr_op_listen() does, and runs `handler` on up to `threads` threads
 * at once, 1 to 4,096. Further requests wait in order, but four more threads are kept for those that
 * were forwarded further than all that are running.
 */
int vr_server_start(const struct vr_shared_ring *ring,
                    const char *addresses,
                    size_t threads,
                    vr_handler handler,
                    void *argument,
                    struct vr_server **server);

/**
 * What it listens on, with any port 0 filled in, until it is shut down. Empty for a bad handle.
 */
const char *vr_server_addresses(const struct vr_server *server);

/**
 * 0 while it serves. It stops by itself if its listener or reactor fails, or if its client has another
 * receive; this then gives the cause, and vr_server_shutdown() still has to follow. It never waits.
 */
int vr_server_check(const struct vr_server *server);

/**
 * Stops listening, finishes what it has received, closes its peers' connections, and drops the server.
 * Their later calls fail as not sent. The client's other connections stay open. After `timeout_ns` the
 * connections are cut, the handlers that are left are still waited for, and the result is
 * VR_ERROR_TIMED_OUT. Not from a handler.
 */
int vr_server_shutdown(struct vr_server *server,
                       uint64_t timeout_ns);

/**
 * Takes one of the client's rings.
 */
int vr_shared_ring_new(const struct vr_client *client, struct vr_shared_ring **ring);

/**
 * Runs an operation, prepared in the caller's own vr_op, and gives its final completion. On 0,
 * look at the completion's `result`, and let go of it with vr_completion_drop(). On an error, the
 * entry's buffers are still yours. A connect with VR_OP_RECONNECT gives its first
 * VR_EVENT_CONNECTED, and goes on until its connection is closed.
 */
int vr_shared_ring_run(const struct vr_shared_ring *ring,
                       const struct vr_op *op,
                       struct vr_completion **completion);

/**
 * As vr_shared_ring_run(), and shows the completions before the final one, such as a fan-out's
 * replies, to `each`, on this thread. Each of those lasts until `each` returns. They queue
 * without bound meanwhile, so receive on a vr_ring, which pushes back.
 */
int vr_shared_ring_run_each(const struct vr_shared_ring *ring,
                            const struct vr_op *op,
                            void (*each)(struct vr_completion *completion, void *argument),
                            void *argument,
                            struct vr_completion **completion);

/**
 * Starts `len` operations together, waits for them all, and gives what vr_shared_ring_run() would
 * for each, in the same order. There may be more than the ring has slots for. On 0, let go of every
 * completion. On an error, none has started. All replies are held until the last has come, so give
 * calls destinations if theirs would not fit the receive arena together.
 */
int vr_shared_ring_run_all(const struct vr_shared_ring *ring,
                           const struct vr_op *ops,
                           size_t len,
                           struct vr_completion **completions);

/**
 * Stops the ring's thread. No other thread may be in a call on it.
 */
int vr_shared_ring_drop(struct vr_shared_ring *ring);

/**
 * As vr_config_default(), for a command-line tool: 16 connections, two rings of 64 operations, no
 * forwarding, and arenas that just fit `max_message`, which stays 16 MiB. Such a pool is not faulted
 * in at the start.
 */
int vr_config_small(struct vr_config *config,
                    size_t size);

/**
 * Makes a waker for the ring.
 */
int vr_ring_waker(struct vr_ring *ring, struct vr_waker **waker);

/**
 * A completion follows, whose reaper sees all that this thread did before. Safe from any thread or
 * signal handler. Once the ring is dropped, it may wake a later ring of the client for nothing.
 */
int vr_waker_wake(const struct vr_waker *waker);

/**
 * Gives the handle up. A vr_waker_wake() whose completion has been seen need not have returned yet.
 */
int vr_waker_drop(struct vr_waker *waker);

/**
 * Makes `len` bytes of yours a body or destination, with no set-up. You may use them while you have
 * their handle, or a completion that holds it, and again once `release` has run. Do not otherwise:
 * after a failure with `outcome_unknown` they can still be in use. So `release` may be null only if
 * they outlast the client, and its context or runtime. It does not run if this call fails, nor for bytes
 * in the pool or in added memory that a daemon still has 15 s after its client is dropped.
 */
int vr_buf_wrap(void *bytes,
                size_t len,
                vr_release release,
                void *argument,
                struct vr_buf **buf);

/**
 * As vr_buf_wrap(), for bytes that are only to be sent.
 */
int vr_buf_wrap_const(const void *bytes,
                      size_t len,
                      vr_release release,
                      void *argument,
                      struct vr_buf **buf);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VERBRING_H */
