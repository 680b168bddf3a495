/* paths MODE: one connection over two tcp addresses, of which one is a standby. */
#include "test.h"

static vr_path_info await_up(vr_client *client, vr_ring *ring, vr_ring *other,
                             vr_connection connection, size_t number)
{
    vr_path_info path;
    for (uint64_t end = now(CLOCK_MONOTONIC) + 60 * SECOND;; usleep(1000)) {
        OK(vr_client_path_info(client, connection, number, &path, sizeof path));
        if (!strcmp(path.state, "up"))
            return path;
        CHECK(now(CLOCK_MONOTONIC) < end);
        vr_op_nop(vr_ring_entry(ring));
        EXPECT(ring, VR_EVENT_DONE);
        vr_op_nop(vr_ring_entry(other));
        EXPECT(other, VR_EVENT_DONE);
    }
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    vr_config config = small_config();
    CHECK(config.path_timeout_ns == SECOND);
    /* So that a pause does not pass over the first address. */
    config.path_timeout_ns = config.grace_ns = 120 * SECOND;
    vr_client *server = attach(arguments[1], &config), *client = attach(arguments[1], &config);
    vr_ring *listening = new_ring(server), *ring = new_ring(client);
    vr_op_listen(vr_ring_entry(listening), "tcp://127.0.0.1:0,tcp://127.0.0.2:0");
    char addresses[128];
    snprintf(addresses, sizeof addresses, "%s+standby",
             vr_completion_text(EXPECT(listening, VR_EVENT_LISTENING)));

    vr_op *entry = vr_ring_entry(ring);
    vr_op_connect(entry, addresses);
    entry->flags |= VR_OP_ALL_PATHS;
    OK(vr_ring_submit(ring));
    vr_op_accept(vr_ring_entry(listening), EXPECT(listening, VR_EVENT_INCOMING)->connection);
    EXPECT(listening, VR_EVENT_CONNECTED);
    vr_connection connection = EXPECT(ring, VR_EVENT_CONNECTED)->connection;

    vr_connection_info info;
    OK(vr_client_connection_info(client, connection, &info, sizeof info));
    CHECK(info.paths == 2);
    vr_path_info first = await_up(client, ring, listening, connection, 0);
    vr_path_info second = await_up(client, ring, listening, connection, 1);
    CHECK(!first.standby && first.bytes_sent > 0 && !strncmp(first.peer, "tcp://127.0.0.1:", 16));
    CHECK(second.standby && second.bytes_sent == 0 && second.losses == 0 && !*second.cause);
    CHECK(vr_client_path_info(client, connection, 2, &first, sizeof first) == VR_ERROR_INVALID_INPUT);

    /* A channel passes its wish on, or this address would be fine. */
    vr_shared_ring *shared;
    vr_channel *channel;
    vr_completion *reply;
    OK(vr_shared_ring_new(client, &shared));
    OK(vr_channel_new_all_paths(shared, "shm://nobody", &channel));
    OK(vr_channel_call(channel, NULL, 0, NULL, 60 * SECOND, &reply));
    CHECK(reply->result == VR_ERROR_INVALID_INPUT && strstr(vr_completion_text(reply), "paths"));

    config.path_timeout_ns = 1;
    CHECK(vr_config_footprint(&config) == VR_ERROR_INVALID_INPUT);
    return 0;
}
