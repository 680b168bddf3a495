/* The released layouts and numbers, which compiled programs rely on. Only ever add to this file. */
#include <verbring.h>

#define FIXED(type, size) _Static_assert(sizeof(type) == size, #type)
/* A struct that gains a field gets its new size here; the library must still take the old one. */
#define MAY_GROW FIXED
#define FIELD(type, field, offset, size) \
    _Static_assert(offsetof(type, field) == offset && sizeof(((type *)0)->field) == size, #field)
#define NUMBER(name, value) _Static_assert(name == value, #name)

MAY_GROW(vr_config, 248);
FIELD(vr_config, size, 0, 8);
FIELD(vr_config, name, 8, 8);
FIELD(vr_config, max_message, 16, 8);
FIELD(vr_config, max_connections, 24, 8);
FIELD(vr_config, max_rings, 32, 8);
FIELD(vr_config, ring_depth, 40, 8);
FIELD(vr_config, max_regions, 48, 8);
FIELD(vr_config, send_bytes, 56, 8);
FIELD(vr_config, receive_bytes, 64, 8);
FIELD(vr_config, small_buffers, 72, 8);
FIELD(vr_config, credits, 80, 8);
FIELD(vr_config, keepalive_ns, 88, 8);
FIELD(vr_config, grace_ns, 96, 8);
FIELD(vr_config, handshake_timeout_ns, 104, 8);
FIELD(vr_config, source_address, 112, 8);
FIELD(vr_config, cpu, 120, 4);
FIELD(vr_config, type_of_service, 124, 4);
FIELD(vr_config, idle, 128, 4);
FIELD(vr_config, bulk, 132, 4);
FIELD(vr_config, huge_pages, 136, 2);
FIELD(vr_config, shm_any_user, 138, 2);
FIELD(vr_config, shared_receive_queue, 140, 2);
FIELD(vr_config, reserved, 142, 2);
FIELD(vr_config, forwarding, 144, 4);
FIELD(vr_config, unpinned, 148, 4);
FIELD(vr_config, ack_timeout, 152, 2);
FIELD(vr_config, retry_count, 154, 2);
FIELD(vr_config, relaxed_ordering, 156, 4);
FIELD(vr_config, secret, 160, 8);
FIELD(vr_config, secret_file, 168, 8);
FIELD(vr_config, second_secret, 176, 8);
FIELD(vr_config, second_secret_file, 184, 8);
FIELD(vr_config, tls_ca_file, 192, 8);
FIELD(vr_config, tls_certificate_file, 200, 8);
FIELD(vr_config, tls_key_file, 208, 8);
FIELD(vr_config, tls_server_name, 216, 8);
FIELD(vr_config, tls_mutual, 224, 8);
FIELD(vr_config, max_header, 232, 8);
FIELD(vr_config, path_timeout_ns, 240, 8);

MAY_GROW(vr_connection_security, 272);
FIELD(vr_connection_security, size, 0, 8);
FIELD(vr_connection_security, secret, 8, 4);
FIELD(vr_connection_security, tls, 12, 4);
FIELD(vr_connection_security, identity, 16, 256);

FIXED(vr_request, 24);
FIELD(vr_request, bits, 0, 24);

FIXED(vr_offer, 24);
FIELD(vr_offer, bits, 0, 24);

MAY_GROW(vr_connection_info, 1488);
FIELD(vr_connection_info, size, 0, 8);
FIELD(vr_connection_info, max_message, 8, 8);
FIELD(vr_connection_info, ece, 16, 8);
FIELD(vr_connection_info, shared_receive_queue, 24, 8);
FIELD(vr_connection_info, transport, 32, 16);
FIELD(vr_connection_info, bulk_path, 48, 16);
FIELD(vr_connection_info, device, 64, 64);
FIELD(vr_connection_info, peer, 128, 320);
FIELD(vr_connection_info, passed_over, 448, 1024);
FIELD(vr_connection_info, max_header, 1472, 8);
FIELD(vr_connection_info, paths, 1480, 8);
MAY_GROW(vr_path_info, 968);
FIELD(vr_path_info, standby, 8, 8);
FIELD(vr_path_info, receive_rate, 48, 8);
FIELD(vr_path_info, state, 56, 16);
FIELD(vr_path_info, cause, 456, 512);

MAY_GROW(vr_completion, 112);
FIELD(vr_completion, user_data, 0, 8);
FIELD(vr_completion, connection, 8, 8);
FIELD(vr_completion, result, 16, 4);
FIELD(vr_completion, event, 20, 4);
FIELD(vr_completion, more, 24, 1);
FIELD(vr_completion, outcome_unknown, 25, 1);
FIELD(vr_completion, reason, 28, 4);
FIELD(vr_completion, header, 32, 8);
FIELD(vr_completion, header_len, 40, 8);
FIELD(vr_completion, body, 48, 8);
FIELD(vr_completion, body_len, 56, 8);
FIELD(vr_completion, value, 64, 8);
FIELD(vr_completion, request, 72, 24);
FIELD(vr_completion, replied, 96, 4);
FIELD(vr_completion, failed, 100, 4);
FIELD(vr_completion, holder, 104, 8);

MAY_GROW(vr_context_config, 48);
FIELD(vr_context_config, size, 0, 8);
FIELD(vr_context_config, cpus, 8, 8);
FIELD(vr_context_config, cpus_len, 16, 8);
FIELD(vr_context_config, memory, 24, 8);
FIELD(vr_context_config, idle, 32, 4);
FIELD(vr_context_config, reserved, 36, 4);
FIELD(vr_context_config, unpinned, 40, 8);

FIXED(vr_op, 128);
FIELD(vr_op, user_data, 0, 8);
FIELD(vr_op, timeout_ns, 8, 8);
FIELD(vr_op, header, 16, 8);
FIELD(vr_op, header_len, 24, 8);
FIELD(vr_op, body, 32, 8);
FIELD(vr_op, destination, 40, 8);
FIELD(vr_op, flags, 48, 4);
FIELD(vr_op, opcode, 52, 4);
FIELD(vr_op, connection, 56, 8);
FIELD(vr_op, subject, 64, 8);
FIELD(vr_op, numbers, 72, 32);

MAY_GROW(vr_timing, 32);
FIELD(vr_timing, size, 0, 8);
FIELD(vr_timing, submission_ring_ns, 8, 8);
FIELD(vr_timing, in_flight_ns, 16, 8);
FIELD(vr_timing, completion_ring_ns, 24, 8);

NUMBER(VR_MAX_HEADER, 64);
NUMBER(VR_LONGEST_HEADER, 256);
NUMBER(VR_MAX_PARTS, 256);
NUMBER(VR_MODE_THREAD, 0);
NUMBER(VR_MODE_EMBEDDED, 1);
NUMBER(VR_MODE_DAEMON, 2);
NUMBER(VR_CONNECTION_NONE, 0);
NUMBER(VR_CONNECTION_LOCAL, 18446744073709551615ull);
NUMBER(VR_EVENT_FAILED, 0);
NUMBER(VR_EVENT_DONE, 1);
NUMBER(VR_EVENT_REPLY, 2);
NUMBER(VR_EVENT_REQUEST, 3);
NUMBER(VR_EVENT_MESSAGE, 4);
NUMBER(VR_EVENT_VALUE, 5);
NUMBER(VR_EVENT_LISTENING, 6);
NUMBER(VR_EVENT_INCOMING, 7);
NUMBER(VR_EVENT_CONNECTED, 8);
NUMBER(VR_EVENT_DISCONNECTED, 9);
NUMBER(VR_EVENT_EXPOSED, 10);
NUMBER(VR_EVENT_QUORUM, 11);
NUMBER(VR_EVENT_MEMORY_ADDED, 12);
NUMBER(VR_EVENT_OFFER, 13);
NUMBER(VR_IDLE_ADAPTIVE, 0);
NUMBER(VR_IDLE_BUSY, 1);
NUMBER(VR_IDLE_SLEEP, 2);
NUMBER(VR_BULK_AUTO, 0);
NUMBER(VR_BULK_FRAGMENTS, 1);
NUMBER(VR_BULK_POOL_KEY, 2);
NUMBER(VR_ERROR_INVALID_INPUT, -EINVAL);
NUMBER(VR_ERROR_TOO_LARGE, -EMSGSIZE);
NUMBER(VR_ERROR_EXHAUSTED, -ENOBUFS);
NUMBER(VR_ERROR_RING_FULL, -EBUSY);
NUMBER(VR_ERROR_TIMED_OUT, -ETIMEDOUT);
NUMBER(VR_ERROR_CANCELLED, -ECANCELED);
NUMBER(VR_ERROR_REFUSED, -ECONNREFUSED);
NUMBER(VR_ERROR_REJECTED, -ECONNABORTED);
NUMBER(VR_ERROR_UNREACHABLE, -EHOSTUNREACH);
NUMBER(VR_ERROR_ADDRESS_IN_USE, -EADDRINUSE);
NUMBER(VR_ERROR_UNAVAILABLE, -ENODEV);
NUMBER(VR_ERROR_PERMISSION_DENIED, -EPERM);
NUMBER(VR_ERROR_UNKNOWN_CONNECTION, -ENOTCONN);
NUMBER(VR_ERROR_CLOSED, -ESHUTDOWN);
NUMBER(VR_ERROR_PEER_LOST, -ECONNRESET);
NUMBER(VR_ERROR_PROTOCOL, -EPROTO);
NUMBER(VR_ERROR_VERSION_MISMATCH, -EPROTONOSUPPORT);
NUMBER(VR_ERROR_LIMIT_REACHED, -EDQUOT);
NUMBER(VR_ERROR_UNKNOWN_REGION, -ENOKEY);
NUMBER(VR_ERROR_OUT_OF_RANGE, -ERANGE);
NUMBER(VR_ERROR_ACCESS_DENIED, -EACCES);
NUMBER(VR_ERROR_NO_QUORUM, -ENOLINK);
NUMBER(VR_ERROR_DETACHED, -EOWNERDEAD);
NUMBER(VR_ERROR_SYSTEM, -EIO);
NUMBER(VR_ERROR_BAD_HANDLE, -EBADF);
NUMBER(VR_ERROR_EMPTY, -EAGAIN);
NUMBER(VR_ERROR_PANIC, -ENOTRECOVERABLE);
NUMBER(VR_OP_RECEIPT, 1);
NUMBER(VR_OP_RECONNECT, 2);
NUMBER(VR_OP_GROUP, 4);
NUMBER(VR_OP_RECORD_TIMING, 8);
NUMBER(VR_OP_PLACING, 32);
NUMBER(VR_FLUSH_VISIBLE, 0);
NUMBER(VR_FLUSH_PERSISTENT, 1);
NUMBER(VR_RIGHTS_READ, 1);
NUMBER(VR_RIGHTS_WRITE, 2);
NUMBER(VR_RIGHTS_ATOMIC, 4);
NUMBER(VR_RIGHTS_ALL, 7);
NUMBER(VR_MAX_REPLICAS, 32);

MAY_GROW(vr_reply, 32);
FIELD(vr_reply, header, 0, 8);
FIELD(vr_reply, header_room, 8, 8);
FIELD(vr_reply, header_len, 16, 8);
FIELD(vr_reply, body, 24, 8);
