//! Only those who know the secret get in. What is on the wire is tested with each link's handshake.

use crate::support::{End, Expect, KIB, Listener, Net, Setup, Side, secret};
use verbring::{ErrorKind, Op};

cases! {
    both_ends_prove_the_secret,
    wrong_or_missing_secret_is_denied_and_takes_no_place,
    either_of_two_secrets_is_accepted,
    list_never_falls_back_to_a_listener_with_no_secret if |setup| !setup.all_paths,
    many_dials_at_once_fill_every_place,
    group_has_one_set_of_secrets if Setup::shares_reactors,
}

fn end_knowing<'net>(net: &'net Net, name: Option<&str>) -> End<'net> {
    net.end_with(|config| config.secret = name.and_then(secret))
}

/// Not even `reconnect` tries again.
#[track_caller]
fn is_denied(client: &End<'_>, address: &str, words: &str) {
    let connect = Op::connect(address).reconnect();
    let error = client.refuses(connect, ErrorKind::PermissionDenied).error.to_string();
    assert!(error.contains(words) && error.contains("; ") && !error.contains("=="), "{error}");
}

fn join<'net>(client: End<'net>, server: &End<'net>, listener: &Listener) -> [Side<'net>; 2] {
    let (dialled, accepted) = client.connect(server, listener);
    [Side::new(client, dialled), Side::new(server.clone(), accepted)]
}

fn both_ends_prove_the_secret(net: &Net) {
    let (client, server) = net.pair_with(|config| config.secret = secret("right"));
    client.exchange(&server, 300 * KIB, 5);
    for side in [&client, &server] {
        let info = side.info(side.connection);
        assert_eq!((info.secret, info.tls), (true, net.setup.tls));
        assert_eq!(info.bulk_path, net.setup.bulk_path());
        assert_eq!(side.client.config().secret, secret("right"));
        let shown = format!("{:?} {:?} {info:?}", side.client.config(), side.stats());
        assert!(!shown.contains("right="), "{shown}");
    }
}

fn wrong_or_missing_secret_is_denied_and_takes_no_place(net: &Net) {
    let server =
        net.end_with(|config| (config.secret, config.max_connections) = (secret("right"), 1));
    let listener = server.listen();
    let strangers = [(Some("wrong"), "is not this side's"), (None, "wants a secret")];
    let strangers = strangers.map(|(name, words)| (end_knowing(net, name), words));
    let deny_all = || strangers.iter().for_each(|(it, why)| is_denied(it, &listener.address, why));
    deny_all();
    assert!(!server.has(listener.ticket) && server.stats().connections.is_empty());
    let [client, server] = join(end_knowing(net, Some("right")), &server, &listener);
    // A stranger does not even learn that the server is full.
    deny_all();
    client.ping(&server);
}

fn either_of_two_secrets_is_accepted(net: &Net) {
    let server = net
        .end_with(|config| (config.secret, config.second_secret) = (secret("old"), secret("new")));
    let listener = server.listen();
    for name in ["old", "new"] {
        let client = end_knowing(net, Some(name));
        let (dialled, accepted) = client.connect(&server, &listener);
        assert!(client.info(dialled).secret && server.info(accepted).secret);
    }
    is_denied(&end_knowing(net, Some("third")), &listener.address, "secret");
}

fn list_never_falls_back_to_a_listener_with_no_secret(net: &Net) {
    let [client, open, guarded] =
        [Some("right"), None, Some("right")].map(|it| end_knowing(net, it));
    let (less, enough, gone) =
        (open.listen(), guarded.listen(), open.listen_with(Op::listen(&open.private_address())));
    open.cancel(gone.ticket);
    is_denied(&client, &format!("{},{}", less.address, gone.address), "has no secret");

    let both = Listener { address: format!("{},{}", less.address, enough.address), ..enough };
    let (dialled, _) = client.connect(&guarded, &both);
    assert!(client.info(dialled).passed_over.contains("has no secret"));
    assert!(!open.has(less.ticket));
}

/// On verbs each first dial to an address is rejected with a challenge, which must not use places up.
fn many_dials_at_once_fill_every_place(net: &Net) {
    // More than the spare queue pairs, where they are cheap.
    let (addresses, places) = if net.setup.is_simulated() { (62, 64) } else { (4, 8) };
    let [client, server] = [(); 2].map(|()| {
        net.end_with(|config| {
            (config.secret, config.max_connections, config.ring_depth) =
                (secret("right"), places, 128)
        })
    });
    let listeners = Vec::from_iter((0..addresses).map(|_| server.listen()));
    let targets = listeners.iter().chain(std::iter::repeat(&listeners[0])).take(places);
    let dials = Vec::from_iter(targets.map(|it| (it, client.submit(Op::connect(&it.address)))));
    dials.iter().for_each(|(listener, _)| _ = server.accept(listener));
    dials.iter().for_each(|&(_, dial)| _ = client.finish(dial).connected());
}

fn group_has_one_set_of_secrets(net: &Net) {
    let [first, second] =
        net.neighbours_with(|nth, config| config.secret = secret(["a", "b"][nth]));
    let listener = first.listen_with(Op::listen(&first.private_address()).group());
    let joined = second.refuses(Op::listen(&listener.address).group(), ErrorKind::InvalidInput);
    assert!(joined.error.to_string().contains("other secrets"), "{}", joined.error);
}
