/* secrets MODE FOLDER: the secret and TLS. FOLDER has `secret`, and node.pem and node.key. */
#include "test.h"

static const char OLD[] = "the secret that is on its way out";

/* Connects, and returns what the listener knows of its peer. */
static vr_connection_security join(vr_client *server, vr_ring *listening, vr_client *client,
                                   const char *address)
{
    vr_ring *ring = new_ring(client);
    vr_op_connect(vr_ring_entry(ring), address);
    OK(vr_ring_submit(ring));
    vr_connection incoming = EXPECT(listening, VR_EVENT_INCOMING)->connection;
    vr_connection_security security;
    OK(vr_client_connection_security(server, incoming, &security, sizeof security));
    vr_op_accept(vr_ring_entry(listening), incoming);
    EXPECT(listening, VR_EVENT_CONNECTED);
    EXPECT(ring, VR_EVENT_CONNECTED);
    return security;
}

static void serve(const char *mode, vr_config own, vr_config peer, const char *identity)
{
    vr_client *server = attach(mode, &own);
    vr_ring *ring = new_ring(server);
    vr_op_listen(vr_ring_entry(ring), "tcp://127.0.0.1:0");
    char address[64];
    snprintf(address, sizeof address, "%s", vr_completion_text(EXPECT(ring, VR_EVENT_LISTENING)));

    vr_config nothing = small_config();
    vr_ring *stranger = new_ring(attach(mode, &nothing));
    vr_op_connect(vr_ring_entry(stranger), address);
    EXPECT_ERROR(stranger, VR_ERROR_PERMISSION_DENIED);

    vr_connection_security security = join(server, ring, attach(mode, &peer), address);
    CHECK(security.secret == 1 && security.tls == (*identity != 0));
    CHECK(!strcmp(security.identity, identity));
}

int main(int count, char **arguments)
{
    CHECK(count == 3 && !chdir(arguments[2]));
    vr_config server = small_config(), client = small_config();
    server.secret_file = "secret";
    server.second_secret = client.secret = OLD;
    serve(arguments[1], server, client, "");

    vr_config bad = server;
    bad.secret = OLD;
    CHECK(vr_config_footprint(&bad) == VR_ERROR_INVALID_INPUT && strstr(vr_last_error(), "both"));
    bad = client;
    bad.secret = "hunter2";
    CHECK(vr_config_footprint(&bad) == VR_ERROR_INVALID_INPUT && !strstr(vr_last_error(), "hunter"));
    bad = client;
    bad.tls_mutual = 1;
    CHECK(vr_config_footprint(&bad) < 0);

    server.tls_ca_file = server.tls_certificate_file = "node.pem";
    server.tls_key_file = "node.key";
    server.tls_server_name = "node";
    server.tls_mutual = 1;
    if (vr_config_footprint(&server) == VR_ERROR_UNAVAILABLE) {
        fprintf(stderr, "%s\n", vr_last_error());
        return 77;
    }
    serve(arguments[1], server, server, "DNS:node");
    return 0;
}
